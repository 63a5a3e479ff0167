"""Deep co-training: Qiao, Shen, Zhang, Wang and Yuille, ECCV 2018."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import HeadsHandler, SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import gaussian_ramp
from monai_dtsc.losses.consistency import cross_entropy, jensen_shannon, pseudo_label_loss
from monai_dtsc.networks import sibling
from monai_dtsc.transforms.perturb import spread


@dataclass(kw_only=True, eq=False)
class CoTrainingHandler(SemiSupervisedHandler):
    """Two networks agree on unlabelled rows, and each resists the examples that fool the other.

    Args:
        agreement_weight, difference_weight: of those two terms, reached after the share `ramp` of the run.
        epsilon: the adversarial change of each value, in standard deviations of the case.
        reinitialize: what the second network does not copy from the user's: the "head", or "all".
    """

    default_ema = 0.9

    agreement_weight: Weight = 10.0
    difference_weight: Weight = 0.5
    epsilon: float = 0.02
    ramp: Share = 0.4
    reinitialize: str = "head"

    def add_parts(self) -> None:
        self.others = self.keep("others", HeadsHandler())

    def build(self, step: Step) -> None:
        self.others.build(step.engine, network2=sibling(step.network, self.reinitialize))

    def _fooling(self, step: Step, network: nn.Module, view: Tensor) -> Tensor:
        def loss(logits: Tensor) -> Tensor:
            guesses = self.task.choices(logits[step.labeled :])
            return self.task(logits[: step.labeled], step.labels) + pseudo_label_loss(guesses, guesses, 0)

        change = self.epsilon * spread(view) * step.slope(network, view, loss).sign()
        return step.showing(view + change, step.all_rows)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        networks, labeled = [step.network, self.others["network2"]], step.labeled
        second = torch.cat([step.view(1)[:labeled], step.student_view[labeled:]])
        views = [step.student_view, step.showing(second, step.all_rows)]
        logits = step.run(networks[1], views[1]).logits
        said = [self.task.choices(step.student.logits), self.task.choices(logits)]
        resisted = [
            step.run(networks[1 - k], self._fooling(step, networks[k], views[k]), track=False).logits for k in (0, 1)
        ]
        difference = torch.stack(
            [cross_entropy(said[k].detach(), self.task.choices(resisted[k])) for k in (0, 1)]
        ).sum()
        ramp = gaussian_ramp(step.progress, self.ramp)
        return {
            "supervised2": self.task(logits[:labeled], step.labels),
            "agreement": ramp * self.agreement_weight * jensen_shannon(said[0][labeled:], said[1][labeled:]),
            "difference": ramp * self.difference_weight * difference,
        }

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {"network2": self.others["network2"]}
