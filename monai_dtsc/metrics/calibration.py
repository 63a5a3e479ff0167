"""What is fitted on validation data after training: a temperature, a conformal level, and thresholds."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_curve
from torch import Tensor

MIN_PATIENTS = 30
MIN_POSITIVES = 3


def fit_temperature(logits: Tensor, marks: np.ndarray, task: torch.nn.Module) -> float:
    """Bounded, since a validation set without a mistake would drive it to zero."""
    labels = torch.tensor(marks)
    bounds = (math.log(0.5), math.log(20))
    return math.exp(minimize_scalar(lambda log: float(task(logits / math.exp(log), labels)), bounds=bounds).x)


def conformal_level(probabilities: np.ndarray, marks: np.ndarray, coverage: float) -> float:
    """The classes with at least this probability include the true one for `coverage` of cases like these."""
    given = np.where(marks == 1, probabilities, np.inf).min(axis=1)  # with findings, the least likely true one
    given = np.sort(given[np.isfinite(given)])
    place = math.floor(round((len(given) + 1) * (1 - coverage), 9))
    return float(given[place - 1]) if place else 0.0


def conformal_sets(probabilities: np.ndarray, level: float) -> np.ndarray:
    """Where no class reaches the level, the two likeliest are kept: such a case is uncertain too."""
    sets = probabilities >= level
    return np.where(sets.any(axis=1, keepdims=True), sets, probabilities >= np.sort(probabilities, axis=1)[:, [-2]])


def fit_thresholds(probabilities: np.ndarray, marks: np.ndarray) -> list[float]:
    """For each finding, where sensitivity plus specificity is highest. 0.5 if it has too few cases."""
    thresholds = []
    for scores, mark in zip(probabilities.T, marks.T, strict=True):
        if min((mark == 1).sum(), (mark == 0).sum()) < MIN_POSITIVES:
            thresholds.append(0.5)
            continue
        alarms, hits, cuts = roc_curve(mark[mark >= 0], scores[mark >= 0])
        thresholds.append(float(cuts[1:][np.argmax((hits - alarms)[1:])]))
    return thresholds
