"""RAC-MT: Hang, Huang, Liang, Lei, Choi and Qin, MICCAI 2022."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.arguments import Count, Positive, Weight
from monai_dtsc.handlers import HeadsHandler, QueueHandler, Step
from monai_dtsc.losses.consistency import one_hot
from monai_dtsc.losses.masked import masked_logits, masked_mean
from monai_dtsc.methods.src_mt import ClassWeighted
from monai_dtsc.networks import mlp
from monai_dtsc.tasks import MultiClass

KEY_WIDTH, LOOK_AHEAD = 128, 0.001


def reliable_contrast(keys: Tensor, labels: Tensor, weights: Tensor, filled: Tensor, temperature: float) -> Tensor:
    """Supervised contrast within a pool, where a pair counts as the product of its rows' weights."""
    others = filled & ~torch.eye(len(keys), dtype=torch.bool, device=keys.device)
    logs = masked_logits(keys @ keys.T / temperature, others).log_softmax(dim=1)
    return -masked_mean(weights * masked_mean(weights * logs, (labels @ labels.T) * others), filled)


@dataclass(kw_only=True, eq=False)
class RACMTHandler(ClassWeighted):
    """Mean Teacher with contrast, where a small network learns how far to rely on each unlabelled row."""

    tasks = (MultiClass,)

    contrast_weight: Weight = 0.05
    temperature: Positive = 0.5
    bank_size: Count = 1024

    def build(self, step: Step) -> None:
        super().build(step)
        self.bank, self.heads = self.keep("bank", QueueHandler(self.bank_size)), self.keep("heads", HeadsHandler())
        projector = nn.Linear(step.student.features.shape[1], KEY_WIDTH)
        self.heads.build(step.engine, projector=projector, reliability=mlp(step.student.logits.shape[1], 100, 1))
        self.teacher.follow("projector", projector)

    def _look_ahead(self, step: Step, slopes: Tensor) -> Tensor:
        """How the labelled loss would change if the last layer took a step against the unlabelled logits' `slopes`."""
        logits, features = (rows.detach() for rows in step.student)
        now = logits[: step.labeled]
        then = now - LOOK_AHEAD * (features[: step.labeled] @ features[step.labeled :].T + 1) @ slopes
        return self.task(then, step.labels) - self.task(now, step.labels)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        if not (strength := self.strength(step)):
            return {}
        student, teacher, labeled = step.student, self.teach(step, step.view(1)), step.labeled
        learned = self.heads["reliability"](student.logits[labeled:].detach().softmax(dim=1))[:, 0].sigmoid()
        errors = self.row_errors(step, student.logits, teacher.logits)
        # A row's error depends on its own logits alone, so this is each row's slope.
        slopes = torch.autograd.grad(errors.sum(), student.logits, retain_graph=True)[0][labeled:]

        weights = F.pad(learned.detach(), (labeled, 0), value=1)[:, None]
        labels = torch.cat(
            [self.task.targets(step.labels, teacher.logits.shape[1])[0], one_hot(teacher.logits[labeled:])]
        )
        keys = F.normalize(self.teacher.pieces["projector"](teacher.features))
        *stored, filled = self.bank.exchange(keys, labels, weights)
        own = (F.normalize(self.heads["projector"](student.features)), labels, weights)
        keys, labels, weights = (torch.cat(pair) for pair in zip(own, stored, strict=True))
        contrast = reliable_contrast(
            keys, labels, weights[:, 0], F.pad(filled, (len(errors), 0), value=True), self.temperature
        )
        consistency = errors[:labeled].mean() + masked_mean(errors[labeled:], learned.detach())
        return {
            "consistency": strength * self.weight * consistency,
            "contrastive": strength * self.contrast_weight * contrast,
            "look_ahead": self._look_ahead(step, F.normalize(learned, p=1, dim=0)[:, None] * slopes),
        }
