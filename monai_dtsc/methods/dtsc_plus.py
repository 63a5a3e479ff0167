"""Our recipe on top of DT-SC's teacher, AL-c and RL-c. docs/methods.md gives the reason for each change."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from monai_dtsc import ranks
from monai_dtsc.arguments import Count, Share, Weight
from monai_dtsc.handlers import HeadsHandler, ReferencePoolHandler, Step, WithTeacher
from monai_dtsc.losses import AbsoluteLocationLoss, RelativeLocationLoss
from monai_dtsc.losses.consistency import kl_divergence, sharpened_mean
from monai_dtsc.networks import sibling


@dataclass(kw_only=True, eq=False)
class DTSCPlusHandler(WithTeacher):
    """The student and some colleagues first learn from the labels alone. Then the student also learns their joint
    opinion of each unlabelled row, and DT-SC's two terms from its teacher.

    Args:
        colleagues: copies of the network, each with its own head and views. Where the run has cross-fitted, the fold
            networks take their place, and this many of them are asked in each step, in turn.
        warm_up: the share of the run in which they learn. The student is then just the supervised baseline.
        weight: of the joint opinion.
        lambda_a: the weight of AL-c.
        lambda_r: the weight of RL-c, which is a mean over the pool.
    """

    colleagues: NonNegativeInt = 2
    warm_up: Share = 0.5
    weight: Weight = 3.0
    lambda_a: Weight = 0.5
    lambda_r: Weight = 10.0
    pool_size: Count = 1024

    def add_parts(self) -> None:
        super().add_parts()
        self.pool = self.keep("pool", ReferencePoolHandler(self.pool_size))
        self.others = self.keep("others", HeadsHandler())
        self.names = [f"colleague{number + 1}" for number in range(self.colleagues)]
        self.takes_committee = self.colleagues > 0
        self.committee: Sequence[nn.Module] = ()

    def learn_from(self, committee: Sequence[nn.Module]) -> None:
        self.committee, self.names = committee, []

    def _asked(self, step: Step) -> list[nn.Module]:
        if not self.committee:
            return [self.others[name] for name in self.names]
        first = step.engine.state.iteration * self.colleagues
        return [self.committee[(first + turn) % len(self.committee)] for turn in range(self.colleagues)]

    def build(self, step: Step) -> None:
        if self.names:
            copies = {name: sibling(step.network, keep_bias=True) for name in self.names}
            self.others.build(step.engine, **copies)

    def trains_on_unlabeled(self, step: Step) -> bool:
        return step.progress >= self.warm_up

    def student_input(self, step: Step) -> Tensor:
        labeled = step.view(0, images=step.labeled_images)
        return torch.cat([labeled, step.unlabeled_view(0)]) if self.trains_on_unlabeled(step) else labeled

    def _train_colleagues(self, step: Step) -> dict[str, Tensor]:
        self.others.pace = min(1, 2 * (1 - step.progress / self.warm_up))  # they settle before they are asked
        return {
            name: self.task(step.run(self.others[name], step.labeled_view(number)).logits, step.labels)
            for number, name in enumerate(self.names)
        }

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        if not self.trains_on_unlabeled(step):
            return self._train_colleagues(step)
        self.others.stop()
        logits, features = (rows[step.labeled :] for rows in step.student)
        teacher = self.teach(step, step.unlabeled_view(1))
        view = step.showing(step.student_view[step.labeled :], step.unlabeled_rows)
        with torch.no_grad():
            outputs = [teacher, *(step.run(other, view, track=False) for other in self._asked(step))]
        opinion = sharpened_mean(torch.stack([self.task.choices(output.logits) for output in outputs]), 1)
        # Uncentred, a network could lower both feature terms by moving all cases the same way.
        centre = ranks.gather_rows(teacher.features).mean(dim=0)
        places = (features - centre, teacher.features - centre)
        self.pool.add_views(*places)
        return {
            "opinion": self.weight * kl_divergence(opinion, self.task.choices(logits)),
            "al_c": self.lambda_a * AbsoluteLocationLoss()(*places),
            "rl_c": self.lambda_r * RelativeLocationLoss("mean")(*places, *self.pool.read(features)),
        }
