"""Reductions over the entries that count, such as a queue's filled slots. None of them waits for the device."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean along the last axis, and 0 where nothing has weight."""
    return (values * weights).sum(dim=-1) / weights.float().sum(dim=-1).clamp(min=1e-12)


def masked_logits(logits: Tensor, counted: Tensor) -> Tensor:
    """For a softmax that leaves some entries out. They stay finite, so that 0 times their log is 0."""
    return torch.where(counted, logits, -1e4)
