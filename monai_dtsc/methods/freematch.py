"""FreeMatch: Wang et al., ICLR 2023."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import RunningMean, Step, total_steps
from monai_dtsc.handlers.clock import run_decay
from monai_dtsc.losses.consistency import confident, one_hot, pseudo_label_loss
from monai_dtsc.methods.fixmatch import WeakToStrong


def class_thresholds(confidence: Tensor, mean_prediction: Tensor) -> Tensor:
    return confidence * mean_prediction / mean_prediction.amax(dim=-1, keepdim=True)


def _evened(mean: Tensor, histogram: Tensor) -> Tensor:
    return F.normalize(mean / histogram.masked_fill(histogram == 0, torch.inf), p=1, dim=-1)


def fairness_loss(strong: Tensor, kept: Tensor, mean_prediction: Tensor, histogram: Tensor) -> Tensor:
    """Of the kept rows' probabilities, (rows, choices, options). A choice with no kept row costs nothing."""
    batch = _evened((kept * strong).sum(dim=0), (kept * one_hot(strong.detach())).sum(dim=0))
    return (kept.amax(dim=0) * _evened(mean_prediction, histogram) * (batch + 1e-12).log()).sum(dim=-1).mean()


@dataclass(kw_only=True, eq=False)
class FreeMatchHandler(WeakToStrong):
    """FixMatch whose threshold follows the network's confidence, class by class.

    Args:
        momentum: of the running averages. The default is 0.999, or less if the run is too short for it.
    """

    fairness_weight: Weight = 0.001
    momentum: Share | None = None

    def build(self, step: Step) -> None:
        _, choices, options = self.task.choices(step.student.logits).shape
        decay = run_decay(0.999, total_steps(step.engine)) if self.momentum is None else self.momentum
        self.means = self.keep("means", RunningMean(step.images.new_full((3, choices, options), 1 / options), decay))

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        weak, strong = self.by_view(step, self.task.choices(step.student.logits))
        guess = weak.detach().exp()
        measured = [guess.amax(dim=2, keepdim=True).expand_as(guess), guess, one_hot(guess)]
        confidence, mean_prediction, histogram = self.means.update(torch.stack(measured, dim=1))
        threshold = (class_thresholds(confidence, mean_prediction) * one_hot(guess)).sum(dim=2, keepdim=True)
        fairness = fairness_loss(strong.exp(), confident(weak, threshold), mean_prediction, histogram)
        return {
            "pseudo_label": self.weight * pseudo_label_loss(weak, strong, threshold),
            "fairness": self.fairness_weight * fairness,
        }
