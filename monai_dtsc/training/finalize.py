"""After the last step: calibrate, score the test split once, and write the run's files."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from monai_dtsc.data import Cohort
from monai_dtsc.data.labels.tables import write_table
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.handlers.safeguard import LABELS_ALONE
from monai_dtsc.metrics import calibration
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.model.forward import forward
from monai_dtsc.model.references import References
from monai_dtsc.model.scoring import cautions, headline, score_cases
from monai_dtsc.model.trained import Description, Model
from monai_dtsc.networks import Output, logits_of
from monai_dtsc.storage import FORMAT, write_json
from monai_dtsc.training.memory import peak_megabytes
from monai_dtsc.training.settings import TrainSettings

log = logging.getLogger(__name__)
REFERENCE_CASES = 1500
_READING = {"sequences", "channel", "decoder", "spatial_dims", "label_pattern", "label_separator", "classes"}


@torch.no_grad()
def _apply_temperature(network: nn.Module, temperature: float, image: torch.Tensor) -> bool:
    """Into the last layer, so that every copy of the model is calibrated. False if that does not scale the logits."""
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    if not layers:
        return False
    before, state = logits_of(network(image)), {key: value.clone() for key, value in layers[-1].state_dict().items()}
    layers[-1].load_state_dict({key: value / temperature for key, value in state.items()})
    if torch.allclose(logits_of(network(image)) * temperature, before, rtol=1e-2, atol=1e-2):
        return True
    layers[-1].load_state_dict(state)
    return False


def _calibrate(
    network: nn.Module, about: Description, cohort: Cohort, logits: torch.Tensor
) -> tuple[torch.Tensor, list[str]]:
    """Fill in `about`. Returns the validation logits as the model now gives them, and what could not be done."""
    cases, task = cohort.side("val", True), cohort.task
    marks, notes = cohort.marks(cases), []
    if cases["group"].nunique() < calibration.MIN_PATIENTS:
        return logits, [
            f"Validation has {cases['group'].nunique()} labelled patients, and calibrating takes "
            f"{calibration.MIN_PATIENTS}. Probabilities are not calibrated, and every prediction is marked uncertain."
        ]
    temperature = calibration.fit_temperature(logits, marks, task)
    image = cohort.dataset(cases)[[0]]["image"].to(next(network.parameters()).device)
    if _apply_temperature(network, temperature, image):
        about.temperature, logits = temperature, logits / temperature
    else:
        notes.append("Probabilities are not calibrated: the network does not end in a Linear layer.")
    probabilities = task.probabilities(logits.double()).numpy()
    about.conformal_level = calibration.conformal_level(probabilities, marks, about.coverage)
    if cohort.multi_label:
        about.thresholds = calibration.fit_thresholds(probabilities, marks)
    return logits, notes


def _reference_sample(cohort: Cohort) -> pd.DataFrame:
    """Training cases: the labelled ones first, with the classes taking turns, then unlabelled ones."""
    cases = cohort.side("train").sample(frac=1, random_state=0)
    cases = cases.iloc[round_robin(cases["label"].to_numpy())]
    return cases.iloc[np.argsort((cases["label"] == "").to_numpy(), kind="stable")[:REFERENCE_CASES]]


def score_test(
    model: Model, cohort: Cohort, settings: TrainSettings, folder: Path
) -> tuple[dict[str, Any] | None, Output | None]:
    """Writes predictions.csv."""
    cases, about = cohort.side("test"), model.description
    if cases.empty:
        return None, None
    output = forward(model.network, cohort.dataset(cases), about.feature_layer)
    write_table(folder / "predictions.csv", model.table(cases, output))
    return score_cases(model.probabilities(output.logits), cases, about.classes, about.thresholds, settings), output


def conclude(
    folder: Path,
    network: nn.Module,
    network_config: dict[str, Any],
    feature_layer: str | None,
    cohort: Cohort,
    settings: TrainSettings,
    record: dict[str, Any],
    facts: dict[str, Any],
) -> None:
    from monai_dtsc.reports.training_report import write_report

    network.eval()
    about = Description(
        network_config,
        feature_layer,
        cohort.classes,
        asdict(cohort.preprocess),
        settings.model_dump(include=_READING),
        [0.5] * len(cohort.classes) if cohort.multi_label else None,
        coverage=settings.coverage,
        demonstration=settings.is_demo,
        leaky=cohort.leaky,
    )
    cases = {"train": _reference_sample(cohort), "val": cohort.side("val", True), "test": cohort.side("test")}
    outputs: dict[str, Output] = {}
    notes = ["There is no validation data, so the last weights were kept. They are not calibrated."]
    if len(cases["val"]):
        output = forward(network, cohort.dataset(cases["val"]), feature_layer)
        logits, notes = _calibrate(network, about, cohort, output.logits)
        outputs["val"] = Output(logits, output.features)
    outputs["train"] = forward(
        network, cohort.dataset(cases["train"]), feature_layer, record["precision"] == "bfloat16"
    )
    usual = outputs["val" if len(cases["val"]) >= calibration.MIN_PATIENTS else "train"].features
    model = Model(about, network, Novelty.fit(outputs["train"].features, usual), folder)
    model.save(folder)
    references = References.of(cohort, cases["train"], outputs["train"].features)
    references.save(folder)

    scores: dict[str, Any] = {"val": None, "test": None}
    if "val" in outputs:
        scores["val"] = score_cases(
            model.probabilities(outputs["val"].logits), cases["val"], about.classes, about.thresholds, settings
        )
    if settings.score_test:
        scores["test"], tested = score_test(model, cohort, settings, folder)
        outputs |= {"test": tested} if tested else {}
    titles = {title: scores[side] for side, title in (("val", "Validation"), ("test", "Test")) if scores[side]}
    notes = [*cohort.warnings(), *notes, *(note for title, each in titles.items() for note in cautions(title, each))]
    if labels_alone := facts["chosen"]["network"].startswith(LABELS_ALONE):
        notes.append(f"On validation data {settings.method} did not beat the labels alone, so their model was kept.")
    metrics = {
        "format": FORMAT,
        **scores,
        **facts,
        "method": settings.method,
        "labels_alone": labels_alone,
        "classes": cohort.classes,
        "counts": cohort.counts(),
        "peak_memory_mb": peak_megabytes(model.device),
        "calibrated": about.temperature is not None,
        "demonstration": settings.is_demo,
        "leaky": cohort.leaky,
        "patients_verified": cohort.verified,
        "warnings": notes,
    }
    write_json(folder / "metrics.json", metrics)
    write_report(folder, model, cohort, cases, outputs, references, metrics, record)
    counts, chosen = metrics["counts"], facts["chosen"]
    log.info(
        f"Kept the {chosen['network']} of step {chosen['step']}, from {counts['labeled_train']} training "
        f"and {counts['labeled_val']} validation labels. Training ran at {facts['rows_per_second']:.0f} rows a second."
    )
    for title, each in titles.items():
        log.info(headline(title, each))
    for note in notes:
        log.warning(f"Warning: {note}")
