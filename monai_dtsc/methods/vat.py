"""Virtual adversarial training: Miyato, Maeda, Koyama and Ishii, TPAMI 2019."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import entropy, kl_divergence
from monai_dtsc.transforms.perturb import Draws, spread

PROBE = 0.1  # of epsilon. The paper's 1e-6 vanishes in floating point.


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows.flatten(1), eps=1e-30).view(rows.shape)


@dataclass(kw_only=True, eq=False)
class VATHandler(SemiSupervisedHandler):
    """A prediction should survive the small change of its input that alters it most.

    Args:
        epsilon: that change's length, in standard deviations of the case: 6, or 2 for findings.
        weight: of the KL term, reached after the share `ramp` of the run.
        entropy_weight: of the entropy of unlabelled rows.
    """

    default_ema = 0.9

    epsilon: float | None = None
    weight: Weight = 1.0
    entropy_weight: Weight = 0.06
    ramp: Share = 0.4

    def adversarial_change(self, step: Step, clean: Tensor) -> Tensor:
        view = step.student_view
        length = (self.epsilon or (6.0 if self.task.exclusive else 2.0)) * spread(view)
        start = _unit(Draws(step.seed_for("vat"), view).normal(*view.shape[1:]))
        nearby = step.showing(view + PROBE * length * start, step.all_rows)
        slope = step.slope(step.network, nearby, lambda logits: kl_divergence(clean, self.task.choices(logits)))
        return length * _unit(slope)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        clean = self.task.choices(step.student.logits)
        view = step.showing(step.student_view + self.adversarial_change(step, clean), step.all_rows)
        changed = step.run(step.network, view, track=False)
        return {
            "adversarial": self.weight
            * linear_ramp(step.progress, self.ramp)
            * kl_divergence(clean, self.task.choices(changed.logits)),
            "entropy": self.entropy_weight * entropy(clean[step.labeled :]),
        }
