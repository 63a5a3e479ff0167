"""The losses of NoTeacher (Unnikrishnan et al.): negative log-likelihoods of its graphical models."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn


def pair_weights(variances: Sequence[float]) -> dict[tuple[int, int], float]:
    """λ for each pair of observers of one consensus (eq. 18)."""
    precision = sum(1 / variance for variance in variances)
    return {
        (m, k): 1 / (2 * variances[m] * variances[k] * precision) for m, k in combinations(range(len(variances)), 2)
    }


class NoTeacherLoss(nn.Module):
    """Each network, and the label where there is one, observes a hidden consensus with Gaussian noise.

    Args:
        variances: of each network.
        label_variance: of the label.
    """

    def __init__(self, variances: Sequence[float] = (0.25, 0.25), label_variance: float = 0.25) -> None:
        super().__init__()
        self.labeled, self.unlabeled = pair_weights([*variances, label_variance]), pair_weights(variances)

    def misfit(self, outputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        return torch.stack([self.labeled[m, len(outputs)] * (f - targets).square() for m, f in enumerate(outputs)]).sum(
            dim=0
        )

    def disagreement(self, outputs: Sequence[Tensor], weights: dict[tuple[int, int], float]) -> Tensor:
        return torch.stack([weights[m, k] * (outputs[m] - outputs[k]).square() for m, k in self.unlabeled]).sum(dim=0)

    def forward(
        self, outputs: Sequence[Tensor], targets: Tensor, known: Tensor, gamma: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The terms, as means over all rows. Each tensor is (rows, classes), and `known` is 1 where a target is.

        `gamma`, (classes,), is the chance that a case of each class is labelled. It gives NoT-GA (eq. 25 and 26).
        """
        terms = {"supervised": (known * self.misfit(outputs, targets)).sum(dim=1).mean()}
        agreement = self.disagreement(outputs, self.labeled)
        if gamma is None:
            agreement = torch.lerp(self.disagreement(outputs, self.unlabeled), agreement, known)
        else:
            every_label = torch.eye(len(gamma), device=gamma.device)
            energies = self.misfit([f[:, None] for f in outputs], every_label).sum(dim=2)  # (rows, classes)
            terms["hidden_label"] = -((1 - known[:, 0]) * (torch.log1p(-gamma) - energies).logsumexp(dim=1)).mean()
        return terms | {"agreement": agreement.sum(dim=1).mean()}
