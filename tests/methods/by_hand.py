"""One step of a method on a network whose features and logits are its input, so that its terms can be worked out."""

import torch
from monai.transforms import Identity
from torch import nn

from tests.making import trainer_for


def logits(*rows):
    """Images whose predictions are these probabilities."""
    return torch.tensor(rows).clamp(min=1e-30).log()[:, None, None]


def mirror(classes):
    network = nn.Sequential(nn.Flatten(), nn.Linear(classes, classes))
    nn.init.eye_(network[1].weight)
    nn.init.zeros_(network[1].bias)
    return network


def run(kind, labeled, labels, unlabeled, steps=1, perturb=None, network=None, prepare=None, **arguments):
    """The handler after `steps` steps in which nothing learns. `prepare` gets it once its heads are built."""

    class Prepared(kind):
        def build(self, step):
            super().build(step)
            if prepare:
                prepare(self)

    network = network or mirror(labeled.shape[-1])
    method = Prepared([unlabeled], perturb or Identity(), seed=0, **arguments)
    optimizer = torch.optim.SGD(network.parameters(), 0)
    trainer = trainer_for(network, [(labeled, torch.tensor(labels))], [method], steps, optimizer=optimizer)
    trainer.run()
    return method


def terms(*arguments, **options):
    return {name: float(term) for name, term in run(*arguments, **options).terms.items()}
