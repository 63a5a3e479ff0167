"""Telling a task from a trainer's own loss and labels.

A loss may be any callable, so its name says little. It is asked instead which outputs it prefers for made-up labels.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import as_rows, first_tensor, logits_of, plain
from monai_dtsc.tasks.multi_class import MultiClass
from monai_dtsc.tasks.multi_label import MultiLabel
from monai_dtsc.tasks.task import Task

STOCK_LOSSES: dict[type, type[Task]] = {nn.CrossEntropyLoss: MultiClass, nn.BCEWithLogitsLoss: MultiLabel}
_NOT_LOGITS = (
    "The handlers train classifiers whose outputs are logits, and cannot train regression. If the network ends in a "
    "sigmoid or a softmax, remove that, and use a loss on logits such as BCEWithLogitsLoss or CrossEntropyLoss."
)


def refuse_masks(labels: Any) -> None:
    for tensor in tree_leaves(labels):
        if isinstance(tensor, Tensor) and sum(length > 1 for length in tensor.shape[1:]) > 1:
            raise InputError(
                f"A case's label has shape {tuple(tensor.shape[1:])}, as a mask has. The handlers train classification "
                "and cannot train segmentation: give each case one class, or one row of findings."
            )


class _Probe:
    """The user's loss, with outputs and labels of our choice in place of a real batch's.

    The outputs stay between 0 and 1, which even a loss on probabilities accepts.
    """

    def __init__(self, loss: Callable[..., Tensor], prediction: Any, labels: Tensor) -> None:
        self.loss = copy.deepcopy(loss) if isinstance(loss, nn.Module) else loss  # it may keep statistics
        self.prediction, self.labels = prediction, labels

    @torch.enable_grad()
    def __call__(self, outputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient for `outputs`. Both arguments are (rows, classes), and `wanted` is 0 or 1."""
        outputs, real = outputs.clone().requires_grad_(), first_tensor(self.prediction)
        prediction = tree_map_only(
            Tensor, lambda tensor: outputs.view(real.shape) if tensor is real else tensor, self.prediction
        )
        labels = wanted if self.labels.numel() == wanted.numel() else wanted.argmax(dim=1)
        value = plain(self.loss(prediction, labels.view(self.labels.shape).to(self.labels.dtype))).mean()
        return value.detach(), torch.autograd.grad(value, outputs)[0]

    def teaches(self, patterns: list[Tensor]) -> bool:
        """Whether the loss raises the outputs of the labelled classes, and lowers the others."""
        wanted = torch.stack(patterns)
        gradients = torch.stack([self(torch.full_like(each, 0.5), each)[1] for each in patterns])
        return bool((gradients * wanted).sum() < 0 < (gradients * (1 - wanted)).sum())

    def is_softmax(self, wanted: Tensor) -> bool:
        """Whether only the differences between a row's outputs count, so that each row's gradient sums to zero."""
        gradients = torch.cat([self(torch.full_like(wanted, level), wanted)[1] for level in (0, 1)])
        return bool(gradients.sum(dim=1).abs().sum() < 0.02 * gradients.abs().sum())

    def rests_at_labels(self, patterns: list[Tensor]) -> bool:
        """Whether outputs that equal the labels are perfect. As logits, 0 and 1 are far from that."""
        for wanted in patterns:
            (value, gradient), (halfway, _) = self(wanted, wanted), self(torch.full_like(wanted, 0.5), wanted)
            if gradient.any() and value.abs() > 1e-3 * halfway.abs():
                return False
        return True


def _check_values(labels: Tensor, classes: int, indices: bool) -> None:
    """A negative label, or NaN, stands for one that is not known."""
    values = labels.float().nan_to_num(-1)
    wrong = (values >= classes) | (values != values.round()) if indices else values > 1
    if wrong.any():
        expected = f"a class from 0 to {classes - 1}" if indices else "between 0 and 1"
        raise InputError(
            f"The label {values[wrong][0]:g} is not {expected}. The handlers train classification, and cannot train "
            "regression: give each case its class, counted from 0, or a row with 1 or 0 for each finding."
        )


def recognize(loss: Callable[..., Tensor], prediction: Any, labels: Any) -> Task | None:
    """The task that `loss` trains, from what a network returned for some cases and from their labels.

    Returns None where that cannot be told.

    Raises:
        InputError: if the task is surely not classification from logits.
    """
    logits = as_rows(logits_of(prediction)).float()
    rows, classes = logits.shape
    if classes > 1 and (logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 1e-4).all():
        raise InputError(f"The network's outputs are probabilities. {_NOT_LOGITS}")
    if not isinstance(labels, Tensor) or labels.numel() not in (rows, rows * classes):
        return None
    indices = labels.numel() < logits.numel()
    _check_values(labels, classes, indices)
    if classes > 1 and (logits.logsumexp(dim=1).abs() < 1e-4).all():  # the network ends in a log-softmax
        return MultiClass()

    # The classes take turns, and a single output is present and absent in turn.
    turns, columns = (torch.arange(count, device=logits.device) for count in (rows, classes))
    patterns = [((turns[:, None] + start) % max(2, classes) == columns).float() for start in (0, 1)]
    probe = _Probe(loss, prediction, plain(labels))
    try:
        teaches, softmax, rests = (
            probe.teaches(patterns),
            probe.is_softmax(patterns[0]),
            probe.rests_at_labels(patterns),
        )
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):  # it takes labels of another kind
        return None
    if rests and not softmax:
        raise InputError(f"The trainer's loss wants the outputs to equal the labels. {_NOT_LOGITS}")
    if not teaches:
        return None
    return MultiClass() if softmax or indices else MultiLabel()
