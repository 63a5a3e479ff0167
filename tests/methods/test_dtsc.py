import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from monai_dtsc import DTSCHandler
from monai_dtsc.seeds import derive_seed
from monai_dtsc.transforms import default_perturbation, make_view
from tests.making import batches, small_network, trainer_for

EPOCHS, POOL, BANK = 5, 25, 14


def algorithm_1(labeled, unlabeled, scatter_epochs, lambda_r, predictor):
    """The paper's Algorithm 1 as a plain loop. Only the views come from the package."""
    student = small_network()
    projector = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 128))
    predictor = nn.Sequential(nn.Linear(128, 24), nn.ReLU(), nn.Linear(24, 128)) if predictor else nn.Identity()
    consistency, scatter, key_projector = map(copy.deepcopy, (student, student, projector))
    optimizer = torch.optim.SGD(nn.ModuleList([student, projector, predictor]).parameters(), 0.1, momentum=0.9)
    pool, bank, step = torch.zeros(0, 24), torch.zeros(0, 128), 0
    for epoch in range(EPOCHS):
        for batch in labeled:
            x = torch.cat([batch["image"], unlabeled[step % len(unlabeled)]["image"]])
            step += 1
            first, second = (make_view(default_perturbation(), x, derive_seed(derive_seed(7, step), k)) for k in (0, 1))
            features = student[:-1](first)
            loss = F.cross_entropy(student[-1](features)[:4], batch["label"])
            with torch.no_grad():
                other = (consistency if epoch >= scatter_epochs else scatter)[:-1](second)
            a, b = F.normalize(features), F.normalize(other)
            if epoch >= scatter_epochs:
                loss += ((a - b) ** 2).sum(1).mean() + lambda_r * ((a @ pool.T - b @ pool.T) ** 2).sum(1).mean()
            else:
                q, k = F.normalize(predictor(projector(features))), F.normalize(key_projector(other)).detach()
                positive = torch.exp((q * k).sum(1) / 0.7)
                loss += 0.1 * -torch.log(positive / (positive + torch.exp(q @ bank.T / 0.7).sum(1))).mean()
                bank = torch.cat([bank, k])[-BANK:]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            pool = torch.cat([pool, (0.5 * a + 0.5 * b).detach()])[-POOL:]
            for teacher, source, decay in (
                (consistency, student, 0.9),
                (scatter, student, 0.999),
                (key_projector, projector, 0.999),
            ):
                for mine, theirs in zip(teacher.parameters(), source.parameters(), strict=True):
                    mine.data = decay * mine.data + (1 - decay) * theirs.data
    return student, consistency


@pytest.mark.parametrize(
    ("scatter_epochs", "lambda_r", "predictor"), [(2, 1, True), (1, 0.5, False), (0, 1, True), (0, 0, True)]
)
def test_handlers_give_the_weights_of_algorithm_1(scatter_epochs, lambda_r, predictor):
    labeled, unlabeled = batches(3, 4, 0), batches(4, 6, 1, labeled=False)
    student, teacher = algorithm_1(labeled, unlabeled, scatter_epochs, lambda_r, predictor)
    network = small_network()
    method = DTSCHandler(
        unlabeled,
        scatter_fraction=scatter_epochs / EPOCHS,
        lambda_r=lambda_r,
        predictor=predictor,
        pool_size=POOL,
        bank_size=BANK,
        seed=7,
    )
    trainer_for(
        network, labeled, [method], EPOCHS, optimizer=torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    ).run()
    torch.testing.assert_close(network.state_dict(), student.state_dict(), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(
        list(method.teacher.network.parameters()), list(teacher.parameters()), atol=2e-5, rtol=1e-4
    )
