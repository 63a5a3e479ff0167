"""MixMatch: Berthelot et al., NeurIPS 2019."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_dtsc.arguments import Positive, Share, Weight
from monai_dtsc.handlers import SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import cross_entropy, sharpened_mean, squared_error


@dataclass(kw_only=True, eq=False)
class MixMatchHandler(SemiSupervisedHandler):
    """Labels and sharpened guesses are mixed along with their images. Its loss takes the place of the user's.

    Args:
        alpha: of the Beta distribution that the mixing share comes from.
        weight: of the unlabelled rows, reached after the share `ramp` of the run. The paper's 75 for CIFAR-10
            collapses a short run on few classes.
    """

    default_ema = 0.9

    alpha: Positive = 0.75
    temperature: Positive = 0.5
    weight: Weight = 7.5
    ramp: Share = 1.0

    def draw(self, step: Step, rows: int) -> tuple[float, Tensor]:
        """A row's own share, and each row's partner."""
        random = np.random.default_rng(step.seed_for("mixup"))
        share = random.beta(self.alpha, self.alpha)
        return max(share, 1 - share), torch.from_numpy(random.permutation(rows))

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        labeled, second = step.labeled, step.view(1)
        with torch.no_grad():
            outputs = (step.student, step.run(step.network, second, track=False))
            guess = sharpened_mean(torch.stack([self.task.choices(each.logits) for each in outputs]), self.temperature)
        unlabeled = guess[labeled:].exp()
        targets = torch.cat([self.task.known_or(step.labels, guess[:labeled].exp()), unlabeled, unlabeled])
        images = step.showing(torch.cat([step.student_view, second[labeled:]]), step.all_rows, step.unlabeled_rows)
        own, partner = self.draw(step, len(images))
        images, targets = step.mix(images, partner, own), targets[partner].lerp(targets, own)
        said = self.task.choices(step.run(step.network, images, track=False).logits)
        step.supervised = cross_entropy(targets[:labeled].log(), said[:labeled])
        weight = self.weight * linear_ramp(step.progress, self.ramp)
        return {"consistency": weight * squared_error(targets[labeled:].log(), said[labeled:])}
