"""Calibrating a run's model on the cases that were held out for it: out of fold, or half of validation."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from monai_dtsc.data import Cohort
from monai_dtsc.errors import InputError
from monai_dtsc.model.calibration import Calibration, HeldOut, fit_calibration, fit_scaling
from monai_dtsc.model.decisions import operating_points, positive_classes
from monai_dtsc.model.prevalence import check_estimable, estimate_prevalence, given_prevalence
from monai_dtsc.training.cross_fit import Folds, probe_cases
from monai_dtsc.training.pipeline import Predictor
from monai_dtsc.training.settings import TrainSettings

ESTIMATE_CASES = 1500


def calibration_cases(cohort: Cohort) -> pd.DataFrame:
    return cohort.cases[(cohort.cases["cross_fold"] >= 0) | cohort.cases["calibrates"]]


def _data_prevalence(cohort: Cohort) -> np.ndarray:
    return cohort.task.prevalence(cohort.marks(cohort.cases[cohort.cases["split"].isin(["train", "val"])]))


def check_decision_keys(cohort: Cohort, settings: TrainSettings) -> None:
    """Refuse, before training, what could not be done after it."""
    task, classes, cases = cohort.task, cohort.classes, calibration_cases(cohort)
    positive, marks = positive_classes(settings, task, classes), cohort.marks(cases)
    for name, point in operating_points(settings, task, classes, positive).items():
        needed = marks[:, classes.index(name)] == int(point.score == "sensitivity")
        if (count := cases["group"][needed].nunique()) < 2:
            raise InputError(
                f"The {point.score} of {name} cannot be set on {count} held-out patients. Label more, "
                "name another class with --positive, or leave the key out."
            )
    if settings.prevalence == "estimate":
        check_estimable(len(cohort.side("train", False)))
    elif settings.prevalence is not None:
        given_prevalence(settings.prevalence, _data_prevalence(cohort), task, classes, positive)
    if settings.ensemble and not cohort.cross_folds:
        raise InputError(
            "ensemble keeps the fold networks, and this run has none. Add --cross_fit true, or leave it out."
        )


def calibrate(
    pipeline: Predictor, network: nn.Module, layer: str | None, folds: Folds, cases: pd.DataFrame, logits: Tensor
) -> tuple[Calibration, np.ndarray]:
    """The calibration of `network`, and the calibrated probabilities of `cases`.

    `logits` are those of `cases`: out of fold if the run has folds, and else the network's own on validation data.
    """
    cohort, settings = pipeline.stage.cohort, pipeline.stage.settings
    task, classes, prevalence = cohort.task, cohort.classes, _data_prevalence(cohort)
    used = cases.index.isin(calibration_cases(cohort).index)
    held_out = HeldOut(logits[used], cohort.marks(cases[used]), cases["group"].to_numpy()[used])
    drawn = task.drawn_shares(task.prevalence(cohort.marks(cohort.side("train", True))), settings.balance)
    scaling = fit_scaling(task, held_out, prevalence, drawn)
    scale, shift = torch.ones(len(classes)), torch.zeros(len(classes))
    if folds:
        scale, shift = folds.matching(pipeline.predict(network, probe_cases(cohort), layer).logits)

    site, positive = prevalence, positive_classes(settings, task, classes)
    if settings.prevalence == "estimate":
        pool = cohort.side("train", False).sample(frac=1, random_state=0)[:ESTIMATE_CASES]
        own = scaling(scale * pipeline.predict(network, pool, layer).logits + shift)
        site = estimate_prevalence(task.probabilities(own).numpy(), prevalence, task, classes)
    elif settings.prevalence is not None:
        site = given_prevalence(settings.prevalence, prevalence, task, classes, positive)

    calibration = fit_calibration(task, held_out, scaling, prevalence, site, settings.coverage)
    calibration.operating_points = operating_points(settings, task, classes, positive)
    probabilities = task.probabilities(calibration.apply(logits))
    return calibration.after(scale, shift), probabilities.numpy()
