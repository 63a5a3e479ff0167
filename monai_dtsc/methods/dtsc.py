"""DT-SC: Zhang et al., "Judge Like a Real Doctor: Dual Teacher Sample Consistency Framework"."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.errors import unknown
from monai_dtsc.handlers import (
    EMATeacherHandler,
    HeadsHandler,
    MemoryBankHandler,
    ReferencePoolHandler,
    SemiSupervisedHandler,
    Step,
)
from monai_dtsc.losses import AbsoluteLocationLoss, RelativeLocationLoss, SampleScatterLoss
from monai_dtsc.networks import mlp

KEY_WIDTH = 128


@dataclass(kw_only=True, eq=False)
class DTSCHandler(SemiSupervisedHandler):
    """Add this to a `SupervisedTrainer`'s handlers to train with DT-SC. The defaults are the paper's.

    Args:
        unlabeled_loader: yields what the trainer's loader yields, without labels.
        perturb: any MONAI transform. The default suits normalised 2D and 3D input.
        scatter_fraction: the share of the run in the sample scatter phase. 0 gives SCMT.
        lambda_cl: the weight of the contrastive loss.
        lambda_a: the weight of AL-c.
        lambda_r: the weight of RL-c. 0, with no scatter phase, gives the paper's pure Mean Teacher.
        predictor: whether the student has a predictor after its projector.
        pool_size: slots in the reference sample pool.
        bank_size: slots in the memory bank.
        parts: your own `teacher`, `scatter_teacher`, `pool`, `bank`, `absolute_loss`, `relative_loss` or
            `scatter_loss`, in place of the paper's.
    """

    scatter_fraction: Share = 0.2
    lambda_cl: Weight = 0.1
    lambda_a: Weight = 1.0
    lambda_r: Weight = 1.0
    predictor: bool = True
    pool_size: int = 1024
    bank_size: int = 4096
    parts: Mapping[str, Any] | None = None

    def add_parts(self) -> None:
        chosen: dict[str, Any] = {
            "teacher": EMATeacherHandler(0.9),
            "scatter_teacher": EMATeacherHandler(0.999),
            "pool": ReferencePoolHandler(self.pool_size),
            "bank": MemoryBankHandler(self.bank_size),
            "absolute_loss": AbsoluteLocationLoss(),
            "relative_loss": RelativeLocationLoss(),
            "scatter_loss": SampleScatterLoss(),
        }
        for name, part in (self.parts or {}).items():
            if name not in chosen:
                raise unknown("part", name, chosen)
            chosen[name] = part
        self.teacher: EMATeacherHandler = self.keep("teacher", chosen["teacher"])
        self.scatter_teacher: EMATeacherHandler = self.keep("scatter_teacher", chosen["scatter_teacher"])
        self.pool: ReferencePoolHandler = self.keep("pool", chosen["pool"])
        self.bank: MemoryBankHandler = self.keep("bank", chosen["bank"])
        self.heads = self.keep("heads", HeadsHandler())
        self.absolute_loss, self.relative_loss = chosen["absolute_loss"], chosen["relative_loss"]
        self.scatter_loss = chosen["scatter_loss"]

    def build(self, step: Step) -> None:
        if step.progress < self.scatter_fraction:
            width = step.student.features.shape[1]
            projector = mlp(width, width, KEY_WIDTH)
            predictor = mlp(KEY_WIDTH, width, KEY_WIDTH) if self.predictor else nn.Identity()
            self.heads.build(step.engine, projector=projector, predictor=predictor)
            self.scatter_teacher.follow("projector", projector)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        scattering = step.progress < self.scatter_fraction and bool(self.heads.pieces)  # not in a second `run`
        student = step.student.features
        teacher = step.run((self.scatter_teacher if scattering else self.teacher).network, step.view(1)).features
        self.pool.add_views(student, teacher)
        if scattering:
            query = self.heads["predictor"](self.heads["projector"](student))
            key = self.scatter_teacher.pieces["projector"](teacher)
            self.bank.add(key)
            return {"contrastive": self.lambda_cl * self.scatter_loss(query, key, *self.bank.read(key))}
        for part in (self.scatter_teacher, self.heads, self.bank):
            part.release()
        return {
            "al_c": self.lambda_a * self.absolute_loss(student, teacher),
            "rl_c": self.lambda_r * self.relative_loss(student, teacher, *self.pool.read(student)),
        }

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {"teacher": self.teacher.network}
