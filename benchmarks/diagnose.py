"""What a method's terms do to the network, with a tenth of the labels in `preset screen`.

python benchmarks/diagnose.py BUNDLE DATA [--methods supervised dtsc] [--seeds 0 1 2]

Gradients are lengths over the student's parameters, as multiples of the supervised one: medians over every 20th step.
The rest is of the last student on validation cases, which stand in for unlabelled ones.
"""

import argparse
import logging
import statistics
from collections import defaultdict

import pandas as pd
import torch
from commands import BUNDLES
from monai.bundle import create_workflow
from sklearn.metrics import precision_score
from torch import Tensor

from monai_dtsc.apps.forward import forward
from monai_dtsc.handlers import Step
from monai_dtsc.metrics import mean_auc

EVERY = 20


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the variance along the principal axes."""
    variances = torch.linalg.svdvals(features - features.mean(dim=0)).square()
    return torch.special.entr(variances / variances.sum()).sum().exp().item()


def diagnose(bundle: str, data: str, name: str, seed: int) -> dict[str, float]:
    keys = {"dataset_dir": data, "method": name, "seed": seed, "label_fraction": 0.1, "preset": "screen"}
    workflow = create_workflow(config_file=str(BUNDLES / bundle / "train.json"), **keys)
    job, method = map(workflow.parser.get_parsed_content, ("job", "method_handler"))
    trainer, loss_terms, ratios = workflow.trainer, method.loss_terms, defaultdict(list)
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
    job.speed_up(trainer)
    trainer.state.max_epochs, trainer.state.max_iters = None, job.settings.max_steps
    trainer.run()

    cases = job.cohort.side("val", True)
    (logits, features), marks = forward(trainer.network, job.cohort.dataset(cases), None), job.cohort.marks(cases)
    right = precision_score(marks.argmax(1), logits.argmax(1), labels=range(len(job.classes)), average=None)
    return {
        "AUC": 100 * mean_auc(logits.softmax(1).numpy(), marks),
        "spread: mean cosine distance": torch.pdist(features / features.norm(dim=1, keepdim=True)).square().mean() / 2,
        "effective rank": effective_rank(features),
        **{f"right when it says {label}": 100 * share for label, share in zip(job.classes, right, strict=True)},
        **{term: statistics.median(values) for term, values in ratios.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--methods", nargs="+", default=["supervised", "dtsc"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in given.methods:
        runs = pd.DataFrame([diagnose(given.bundle, given.data, name, seed) for seed in given.seeds], dtype=float)
        print(runs.agg(["mean", "std"]).T.round(2).rename_axis(columns=name).to_string(), flush=True)


if __name__ == "__main__":
    main()
