"""Class-weighted logistic regression, and self-training. Both work on a task's `choices`, and so serve every task."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.tasks import Task

POOL_WEIGHT = 1.0  # of all unlabelled cases together, against all labelled ones
SCALINGS, MAX_ITERATIONS = 20, 100
TYPICAL_VARIANCE = 0.05  # of a fitted prediction, p (1 - p)
TINY = 1e-12


def label_targets(marks: np.ndarray, task: Task) -> Tensor:
    """The labels as probabilities, (cases, choices, options). A choice that is not known is all zeros."""
    nothing = torch.zeros_like(task.choices(torch.zeros(marks.shape)))
    return task.known_or(task.as_labels(marks), nothing)


def at_ratio(probabilities: Tensor, ratio: Tensor) -> Tensor:
    """Scale (cases, choices, options) until each choice's options have the mean `ratio`, by Sinkhorn's iteration."""
    scaled = probabilities.clamp(min=TINY)
    for _ in range(SCALINGS):
        scaled = F.normalize(scaled * ratio / scaled.mean(dim=0).clamp(min=TINY), p=1, dim=2, eps=TINY**2)
    return scaled


def pseudo_labels(probabilities: Tensor, ratio: Tensor) -> Tensor:
    """Sharper targets than a pool's probabilities, in which no class can grow at the cost of another."""
    return at_ratio(at_ratio(probabilities, ratio).square(), ratio)


def regress(rows: Tensor, targets: Tensor, task: Task, penalty: float, start: Tensor) -> Tensor:
    """The weights, shaped like `start` as (inputs, classes), with the least cross-entropy and penalty.

    `targets` is (cases, choices, options), and carries the weight of each case and class.
    """
    total = max(1.0, float(targets.sum()))
    # The search runs in units in which the loss curves about equally along every input, and so ends much sooner.
    curvature = TYPICAL_VARIANCE * targets.sum(dim=2).mean(dim=1) @ rows.square() + penalty
    units = (total / curvature).sqrt()[:, None]

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        unknowns = torch.tensor(values, dtype=rows.dtype).view(start.shape).requires_grad_()
        with torch.enable_grad():
            weights = units * unknowns
            likelihood = (targets * task.choices(rows @ weights)).sum(dtype=torch.float64)
            loss = (penalty / 2 * weights.square().sum() - likelihood) / total
        return loss.item(), torch.autograd.grad(loss, unknowns)[0].flatten().double().numpy()

    first, options = (start / units).flatten().double().numpy(), {"maxiter": MAX_ITERATIONS, "ftol": 1e-6}
    best = minimize(loss_and_gradient, first, jac=True, method="L-BFGS-B", options=options).x
    return units * torch.tensor(best, dtype=rows.dtype).view(start.shape)


def self_train(labeled: Tensor, marks: np.ndarray, pool: Tensor, task: Task, recipe: ProbeRecipe) -> Tensor:
    """Fit the labelled rows, and then in each round also the pool's pseudo-labels, at the labels' class ratio.

    Every class weighs the same, so the logits are those for even odds. Returns (inputs + 1, classes), with the bias
    as the last row.
    """
    rows, targets = F.pad(torch.cat([labeled, pool]), (0, 1), value=1), label_targets(marks, task)
    ratio = F.normalize(targets.sum(dim=0), p=1, dim=1)
    balance = torch.where(ratio > 0, 1 / (ratio * ratio.shape[1]), 0)
    weights = torch.zeros(rows.shape[1], marks.shape[1])
    weights = regress(rows[: len(labeled)], targets * balance, task, recipe.penalty, weights)
    for _ in range(recipe.rounds if len(pool) else 0):
        guesses = pseudo_labels(task.choices(rows[len(labeled) :] @ weights).exp(), ratio)
        share = min(1.0, POOL_WEIGHT * len(labeled) / len(pool))  # a guess never outweighs a label
        weights = regress(rows, torch.cat([targets, share * guesses]) * balance, task, recipe.penalty, weights)
    return weights
