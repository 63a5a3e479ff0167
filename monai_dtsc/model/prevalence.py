"""The key `prevalence`: the classes' shares at the site where a model is used."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.tasks import Task

log = logging.getLogger(__name__)
MIN_CASES = 20  # to estimate a prevalence from
ROUNDS = 500


def place_of(name: str, classes: Sequence[str], key: str) -> int:
    """Where a class that the user typed stands among `classes`. Letter case does not matter."""
    folded = [each.casefold() for each in classes]
    if name.strip().casefold() not in folded:
        raise unknown(f"class in the key {key}:", name, classes)
    return folded.index(name.strip().casefold())


def given_prevalence(
    value: Any, own: np.ndarray, task: Task, classes: Sequence[str], positive: list[str]
) -> np.ndarray:
    """From a share for the `positive` class, shares by name, or a list for all classes. Other classes follow `own`."""
    if isinstance(value, list):
        if len(value) != len(classes):
            raise InputError(f"prevalence has {len(value)} values. Give one for each of {some(classes, 20)}.")
        value = dict(zip(classes, value, strict=True))
    elif not isinstance(value, dict):
        if not positive:
            raise InputError(
                f"prevalence {value} is the share of which class? Add --positive, with one of {some(classes, 20)}."
            )
        value = dict.fromkeys(positive, value)
    if not value:
        return own
    return task.with_shares(own, {place_of(name, classes, "prevalence"): share for name, share in value.items()})


def check_estimable(cases: int) -> None:
    if cases < MIN_CASES:
        raise InputError(
            f"prevalence estimate needs {MIN_CASES} or more new cases, and there are {cases}. "
            "Give the shares that you expect, or leave the key out."
        )


def estimate_prevalence(probabilities: np.ndarray, own: np.ndarray, task: Task, classes: Sequence[str]) -> np.ndarray:
    """By expectation maximisation (Saerens, Latinne and Decaestecker, 2002), from probabilities that hold at `own`."""
    check_estimable(len(probabilities))
    estimate = own
    for _ in range(ROUNDS):
        before = estimate
        # One more case at the model's own prevalence keeps every share off zero.
        estimate = (task.moved(probabilities, own, estimate).sum(axis=0) + own) / (len(probabilities) + 1)
        if np.abs(estimate - before).max() < 1e-6:
            break
    shares = ", ".join(f"{name} {share:.3f}" for name, share in zip(classes, estimate, strict=True))
    log.info(f"Prevalence estimated from {len(probabilities)} cases: {shares}.")
    return estimate
