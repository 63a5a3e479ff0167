"""ESL: Ma, Wang, Liu, Lin and Li, ICCV 2023. Adapted from segmentation."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.arguments import Count, Positive, Share, Weight
from monai_dtsc.handlers import HeadsHandler, QueueHandler, Step, Values, WithStrongViews, WithTeacher, total_steps
from monai_dtsc.handlers.clock import run_decay
from monai_dtsc.losses.consistency import confident, one_hot
from monai_dtsc.losses.masked import masked_mean
from monai_dtsc.networks import mlp
from monai_dtsc.tasks import MultiClass

KEY_WIDTH, NEGATIVES = 128, 255


def soft_label(guess: Tensor, mass: float) -> Tensor:
    """The fewest likeliest classes that reach `mass`, normalised."""
    ordered, order = guess.sort(dim=1, descending=True)
    needed = ordered.cumsum(dim=1) - ordered < mass
    return F.normalize(torch.zeros_like(guess).scatter_(1, order, ordered * needed), p=1)


def prototype_contrast(logits: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Each row's InfoNCE against one slot that is `own` and NEGATIVES that are `other`, with means for the draws."""
    negatives = (NEGATIVES * masked_mean(logits.exp(), other)).clamp(min=1e-12).log()
    return masked_mean(F.softplus(negatives[:, None] - logits), own)


@dataclass(kw_only=True, eq=False)
class ESLHandler(WithTeacher, WithStrongViews):
    """A teacher's dominant classes are a soft label, and confident rows gather around sub-classes.

    Args:
        prototypes: sub-classes of each class. K-means finds them after the share `warm_up` of the run.
    """

    tasks = (MultiClass,)

    weight: Weight = 0.2
    contrast_weight: Weight = 0.1
    threshold: Share = 0.95
    temperature: Positive = 0.5
    prototypes: Count = 5
    bank_size: Count = 1024
    warm_up: Share = 0.1

    def student_input(self, step: Step) -> Tensor:
        return torch.cat([step.labeled_view(0), self.strong_view(step, 0)])

    def build(self, step: Step) -> None:
        self.bank, self.heads = self.keep("bank", QueueHandler(self.bank_size)), self.keep("heads", HeadsHandler())
        width, classes = step.student.features.shape[1], step.student.logits.shape[1]
        self.heads.build(step.engine, projector=mlp(width, width, KEY_WIDTH))
        self.teacher.follow("projector", self.heads["projector"])
        centres = step.images.new_zeros(classes, self.prototypes, KEY_WIDTH)
        self.found = self.keep("prototypes", Values(centres=centres, ready=False))

    def _cluster(self, keys: Tensor, labels: Tensor) -> None:
        from sklearn.cluster import KMeans

        for centres, members in zip(self.found.centres, labels.T > 0, strict=True):
            if len(rows := keys[members].unique(dim=0).cpu().numpy()):
                found = KMeans(min(self.prototypes, len(rows)), random_state=0).fit(rows).cluster_centers_
                centres.copy_(F.normalize(torch.from_numpy(np.resize(found, centres.shape))))
        ranks.copy_from_first([self.found.centres])
        self.found.ready = True

    def _subclass(self, keys: Tensor, labels: Tensor) -> Tensor:
        """One-hot over all prototypes: the nearest of a row's class. Zero for a row without a label."""
        return (labels[:, :, None] * one_hot(torch.einsum("rk,cpk->rcp", keys, self.found.centres))).flatten(1)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        student, labeled = step.student, step.labeled
        weak = torch.cat([step.student_view[:labeled], step.unlabeled_view(0)])
        teacher = self.teach(step, step.showing(weak, step.all_rows))
        guess = teacher.logits[labeled:].softmax(dim=1)
        keys = F.normalize(self.teacher.pieces["projector"](teacher.features))
        taught = F.cross_entropy(student.logits[labeled:], soft_label(guess, self.threshold))
        terms = {"soft_label": self.weight * taught}
        trusted = one_hot(guess) * confident(guess.log(), self.threshold) * self.found.ready
        labels = torch.cat([self.task.targets(step.labels, guess.shape[1])[0], trusted])
        stored_keys, stored_labels, _ = self.bank.exchange(keys, labels)
        if not self.found.ready:
            if step.progress < self.warm_up or not step.progress:
                return terms
            self._cluster(stored_keys, stored_labels)
        groups, stored_groups = self._subclass(keys, labels), self._subclass(stored_keys, stored_labels)
        members, centres = ranks.gather_rows(groups).T, self.found.centres
        means = (F.normalize(members, p=1) @ ranks.gather_rows(keys)).view_as(centres)
        self.found.centres = F.normalize(centres.lerp(means, 1 - run_decay(0.99, total_steps(step.engine))), dim=2)
        own = groups @ stored_groups.T
        logits = F.normalize(self.heads["projector"](student.features)) @ stored_keys.T / self.temperature
        losses, anchors = prototype_contrast(logits, own, stored_labels.sum(dim=1) - own), labels.T * own.any(dim=1)
        over_classes = masked_mean(masked_mean(losses, anchors), anchors.any(dim=1))
        return terms | {"contrastive": self.contrast_weight * over_classes}
