"""CRCKD: Xing, Hou, Li, Yuan, Li and Meng, MICCAI 2021. Adapted from full supervision."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.arguments import Count, Positive, Weight
from monai_dtsc.handlers import HeadsHandler, QueueHandler, Step
from monai_dtsc.losses.consistency import kl_divergence
from monai_dtsc.losses.masked import masked_logits, masked_mean
from monai_dtsc.methods.src_mt import LateTeacher
from monai_dtsc.tasks import MultiClass

KEY_WIDTH = 128


def distillation_loss(odds: Tensor, same: Tensor, other: Tensor, negatives: int) -> Tensor:
    """CCD. `odds` are log(h / k), (rows, slots). `same` marks the slots of a row's class, and `other` the rest."""
    return (masked_mean(F.softplus(-odds), same) + negatives * masked_mean(F.softplus(odds), other)).mean()


@dataclass(kw_only=True, eq=False)
class CRCKDHandler(LateTeacher):
    """Contrastive distillation by class on labelled rows. On all rows, consistency of the predictions and of the
    relations to the classes' centroids.

    Args:
        bank_size: how many of the latest labelled rows each network's bank holds.
        negatives: K. The mean over the bank's other classes stands for so many draws from them.
    """

    tasks = (MultiClass,)

    distillation_weight: Weight = 0.1
    relation_weight: Weight = 1.0
    temperature: Positive = 0.07
    bank_size: Count = 1024
    negatives: Count = 4096

    def build(self, step: Step) -> None:
        self.bank, self.heads = self.keep("bank", QueueHandler(self.bank_size)), self.keep("heads", HeadsHandler())
        width = step.student.features.shape[1]
        self.heads.build(step.engine, student=nn.Linear(width, KEY_WIDTH), teacher=nn.Linear(width, KEY_WIDTH))

    def _relations(self, keys: Tensor, bank: Tensor, labels: Tensor) -> Tensor:
        centroids = F.normalize(labels.T @ bank.relu())
        return masked_logits(keys @ centroids.T / self.temperature, labels.any(dim=0)).log_softmax(dim=1)[:, None]

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        outputs = {"student": step.student, "teacher": self.teach(step, step.view(1))}
        keys = [F.normalize(self.heads[name](output.features)) for name, output in outputs.items()]
        labels = self.task.targets(step.labels, step.student.logits.shape[1])[0]
        *banks, stored, filled = self.bank.exchange(*(each[: step.labeled] for each in keys), labels)
        same = labels @ stored.T
        # The authors fix Z on a bank of random directions. This is its expected value.
        offset = math.log(self.negatives) + 1 / (2 * KEY_WIDTH * self.temperature**2)
        first, second = (
            distillation_loss(
                own[: step.labeled] @ bank.T / self.temperature - offset, same, filled * (1 - same), self.negatives
            )
            for own, bank in zip(keys, reversed(banks), strict=True)
        )
        terms = {"distillation": self.distillation_weight * (first + second)}
        if strength := self.strength(step):
            student, teacher = (self.task.choices(output.logits) for output in outputs.values())
            terms["consistency"] = strength * self.weight * kl_divergence(teacher, student)
            student, teacher = (self._relations(own, bank, stored) for own, bank in zip(keys, banks, strict=True))
            terms["relation"] = self.relation_weight * kl_divergence(teacher, student)
        return terms
