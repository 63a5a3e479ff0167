"""NoTeacher and NoT-GA: Unnikrishnan et al., "Semi-supervised classification of radiology images with NoTeacher"."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers import HeadsHandler, SemiSupervisedHandler, Step
from monai_dtsc.losses import NoTeacherLoss
from monai_dtsc.networks import sibling
from monai_dtsc.tasks import MultiClass


@dataclass(kw_only=True, eq=False)
class NoTeacherHandler(SemiSupervisedHandler):
    """Networks that each see their own view, and all learn by gradient. Its loss takes the place of the user's.

    Args:
        variances: one for each network. The first is the user's.
        label_variance: smaller trusts the labels more. The paper goes down to 1/128 for few volumes.
        reinitialize: what the further networks do not copy from the user's: the "head", or "all".
    """

    default_ema = 0.9

    variances: Sequence[float] = (0.25, 0.25)
    label_variance: float = 0.25
    reinitialize: str = "head"

    def add_parts(self) -> None:
        if len(self.variances) < 2 or min(*self.variances, self.label_variance) <= 0:
            raise InputError("NoTeacher needs two or more variances, and all must be positive.")
        self.loss = NoTeacherLoss(self.variances, self.label_variance)
        self.names = [f"network{number}" for number in range(2, len(self.variances) + 1)]
        self.others = self.keep("others", HeadsHandler())

    def build(self, step: Step) -> None:
        self.others.build(step.engine, **{name: sibling(step.network, self.reinitialize) for name in self.names})

    def labeling_chance(self, step: Step, targets: Tensor) -> Tensor | None:
        return None

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        others = [step.run(self.others[name], step.view(number)) for number, name in enumerate(self.names, 1)]
        outputs = [self.task.probabilities(output.logits) for output in (step.student, *others)]
        targets, known = self.task.targets(step.labels, outputs[0].shape[1])
        below = (0, 0, 0, len(step.images) - step.labeled)
        terms = self.loss(outputs, F.pad(targets, below), F.pad(known, below), self.labeling_chance(step, targets))
        step.supervised = terms.pop("supervised")
        return terms

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {name: self.others[name] for name in self.names}


@dataclass(kw_only=True, eq=False)
class NoTeacherGAHandler(NoTeacherHandler):
    """NoTeacher for when the classes are spread differently among labelled and unlabelled cases.

    Args:
        gamma: for each class, the chance that a case of it is labelled.
        prevalence: without `gamma`, the expected ratio of the classes among the unlabelled cases; even by default.
            Then γ is estimated from it, the labels drawn so far, and the sizes of the two datasets.
    """

    tasks = (MultiClass,)

    gamma: Sequence[float] | None = None
    prevalence: Sequence[float] | None = None

    def add_parts(self) -> None:
        super().add_parts()
        gamma, prevalence = self.gamma, self.prevalence
        if (gamma and prevalence) or not all(0 <= g < 1 for g in gamma or ()) or min(prevalence or [1]) <= 0:
            raise InputError("Give either gamma, each from 0 to below 1, or prevalence, each above 0.")

    def build(self, step: Step) -> None:
        super().build(step)
        logits = step.student.logits
        self.values = logits.new_tensor(self.gamma or self.prevalence or [1] * logits.shape[1])
        if len(self.values) != logits.shape[1]:
            raise InputError(
                f"gamma or prevalence has {len(self.values)} values. "
                f"Give one for each of the {logits.shape[1]} classes."
            )
        if not self.gamma:
            try:
                sizes = [len(loader.dataset) for loader in (step.engine.data_loader, self.unlabeled_loader)]  # type: ignore[union-attr]
            except (AttributeError, TypeError) as error:
                raise InputError(
                    "γ cannot be estimated, since a loader has no dataset with a length. Give gamma."
                ) from error
            self.values *= (
                sizes[1] / sizes[0] / self.values.sum()
            )  # unlabelled cases of each class, for each labelled case
            tally = nn.Module()
            tally.register_buffer("counts", torch.ones_like(self.values))
            self.counts = self.keep("tally", tally).get_buffer("counts")

    def labeling_chance(self, step: Step, targets: Tensor) -> Tensor:
        if self.gamma:
            return self.values
        self.counts += ranks.gather_rows(targets).sum(dim=0)
        shares = self.counts / self.counts.sum()
        return shares / (shares + self.values)
