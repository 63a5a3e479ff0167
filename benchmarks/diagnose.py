"""What a method's terms do to the network, with a tenth of the labels in `preset screen`.

python benchmarks/diagnose.py BUNDLE DATA [--methods supervised dtsc] [--seed 0]

Gradients are lengths over the student's parameters, as multiples of the supervised one: medians over every 20th step.
The features are the last student's, of the validation cases.
"""

import argparse
import logging
import statistics
from collections import defaultdict

import pandas as pd
import torch
from commands import pipeline_of
from torch import Tensor

from monai_dtsc.handlers import Step
from monai_dtsc.model.forward import forward

EVERY = 20


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the variance along the principal axes."""
    variances = torch.linalg.svdvals(features - features.mean(dim=0)).square()
    return torch.special.entr(variances / variances.sum()).sum().exp().item()


def diagnose(bundle: str, data: str, name: str, seed: int) -> dict[str, float]:
    keys = {"dataset_dir": data, "method": name, "seed": seed, "label_fraction": 0.1, "preset": "screen"}
    pipeline = pipeline_of(bundle, **keys)
    stage, method = pipeline.stage, pipeline.method
    trainer, loss_terms, ratios = pipeline.trainer, method.loss_terms, defaultdict(list)
    parameters = [each for each in trainer.network.parameters() if each.requires_grad]

    def length(loss: Tensor) -> float:
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return torch.nn.utils.get_total_norm(gradients).item()

    def watched(step: Step) -> dict[str, Tensor]:
        terms = loss_terms(step)
        if terms and trainer.state.iteration % EVERY == 0:
            supervised = length(step.supervised)
            for term, loss in terms.items():
                ratios[f"gradient of {term}"].append(length(loss) / supervised)
        return terms

    method.loss_terms = watched
    trainer.state.max_epochs, trainer.state.max_iters = None, stage.settings.max_steps
    trainer.run()

    features = forward(trainer.network, stage.cohort.dataset(stage.cohort.side("val", True)), None).features
    distances = torch.pdist(features / features.norm(dim=1, keepdim=True)).square() / 2
    return {
        "spread: mean cosine distance": distances.mean().item(),
        "effective rank": effective_rank(features),
        **{term: statistics.median(values) for term, values in ratios.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--methods", nargs="+", default=["supervised", "dtsc"])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print(pd.DataFrame({name: diagnose(given.bundle, given.data, name, given.seed) for name in given.methods}).round(2))


if __name__ == "__main__":
    main()
