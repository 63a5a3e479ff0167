"""SRC-MT: Liu, Yu, Luo, Dou and Heng, IEEE TMI 2020."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import RunningMean, Step, WithTeacher
from monai_dtsc.handlers.clock import gaussian_ramp


def relation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The rows of a batch should relate to each other alike in two views."""
    return (F.normalize(student @ student.T) - F.normalize(teacher @ teacher.T)).square().sum(dim=1).mean()


@dataclass(kw_only=True, eq=False)
class LateTeacher(WithTeacher):
    """The base of SRC-MT and its successors: consistency counts after the share `warm_up` of the run, and is at its
    full `weight` at the share `ramp`."""

    published_decay = 0.99

    weight: Weight = 1.0
    warm_up: Share = 0.2
    ramp: Share = 0.3

    def trains_on_unlabeled(self, step: Step) -> bool:
        return step.progress >= self.warm_up

    def strength(self, step: Step) -> float:
        return gaussian_ramp(step.progress, self.ramp) if self.trains_on_unlabeled(step) else 0.0


@dataclass(kw_only=True, eq=False)
class ClassWeighted(LateTeacher):
    """Its consistency weighs each class by the inverse of its share among the labels drawn so far."""

    def build(self, step: Step) -> None:
        classes = step.student.logits.shape[1]
        self.shares = self.keep("shares", RunningMean(step.images.new_full((classes,), 1 / classes)))

    def row_errors(self, step: Step, student: Tensor, teacher: Tensor) -> Tensor:
        """From logits. Call it once a step."""
        errors = (self.task.probabilities(student) - self.task.probabilities(teacher)).square()
        if self.task.exclusive:
            errors = errors / self.shares.update(self.task.targets(step.labels, student.shape[1])[0])
        return errors.sum(dim=1)


@dataclass(kw_only=True, eq=False)
class SRCMTHandler(ClassWeighted):
    """Mean Teacher, with consistency also in how the cases of a batch relate to each other."""

    relation_weight: Weight = 1.0

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        if not (strength := self.strength(step)):
            return {}
        student, teacher = step.student, self.teach(step, step.view(1))
        return {
            "consistency": strength * self.weight * self.row_errors(step, student.logits, teacher.logits).mean(),
            "relation": strength * self.relation_weight * relation_loss(student.features, teacher.features),
        }
