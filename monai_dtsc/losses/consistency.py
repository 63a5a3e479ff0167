"""Losses between predictions. Each takes log-probabilities shaped (rows, choices, options): see `Task.choices`."""

import math

import torch
from torch import Tensor


def cross_entropy(target: Tensor, student: Tensor) -> Tensor:
    return -(target.exp() * student).sum(dim=2).mean()


def entropy(prediction: Tensor) -> Tensor:
    return cross_entropy(prediction, prediction)


def kl_divergence(target: Tensor, student: Tensor) -> Tensor:
    """With findings, this is NoTeacher's multi-task KL."""
    target = target.detach()
    return (target.exp() * (target - student)).sum(dim=2).mean()


def squared_error(target: Tensor, student: Tensor) -> Tensor:
    return (student.exp() - target.detach().exp()).square().mean()


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    middle = torch.logaddexp(first, second) - math.log(2)
    return entropy(middle) - (entropy(first) + entropy(second)) / 2


def pseudo_label_loss(target: Tensor, student: Tensor, threshold: float) -> Tensor:
    """Cross-entropy with the target's likeliest option, where that reaches `threshold`. The rest count as zero."""
    confidence, option = target.detach().max(dim=2, keepdim=True)
    return -(student.gather(2, option) * (confidence.exp() >= threshold)).mean()
