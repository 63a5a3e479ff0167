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


def pseudo_label_loss(target: Tensor, student: Tensor, threshold: float | Tensor) -> Tensor:
    """Cross-entropy with the target's likeliest option, where that reaches `threshold`. The rest count as zero."""
    return -(student.gather(2, target.argmax(dim=2, keepdim=True)) * confident(target, threshold)).mean()


def one_hot(scores: Tensor) -> Tensor:
    """Of the largest score along the last axis."""
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(dim=-1, keepdim=True), 1.0)


def confident(target: Tensor, threshold: float | Tensor) -> Tensor:
    """1 for the choices whose likeliest option reaches `threshold`, shaped (rows, choices, 1)."""
    return (target.detach().amax(dim=-1, keepdim=True).exp() >= threshold).float()


def sharpened_mean(predictions: Tensor, temperature: float) -> Tensor:
    """The mean over a first axis of views, raised to the power 1 / `temperature` and normalised."""
    return (predictions.detach().logsumexp(dim=0) / temperature).log_softmax(dim=-1)
