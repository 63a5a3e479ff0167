"""SSCL: Chen et al., MICCAI 2023. Adapted from learning with noisy labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.arguments import Count, Share, Weight
from monai_dtsc.handlers import HeadsHandler, QueueHandler, Step, WithStrongViews, WithTeacher
from monai_dtsc.networks import mlp
from monai_dtsc.tasks import MultiClass

KEY_WIDTH, EDGE = 128, 1e-4


def generalized_cross_entropy(target: Tensor, probabilities: Tensor, power: float = 0.6) -> Tensor:
    return ((1 - (target * probabilities).sum(dim=1).clamp(min=1e-12) ** power) / power).mean()


def graph_contrast(similarity: Tensor, agreement: Tensor, threshold: float) -> Tensor:
    """Both are (rows, candidates), and row i is candidate i."""
    own = torch.eye(*similarity.shape, dtype=torch.bool, device=similarity.device)
    graph = F.normalize(torch.where(own, 1, agreement * (agreement >= threshold)), p=1)
    return 2 + (graph * torch.where(own, -similarity, (1 - similarity).clamp(min=EDGE).log())).sum(dim=1).mean()


@dataclass(kw_only=True, eq=False)
class SSCLHandler(WithTeacher, WithStrongViews):
    """Contrast of two strong views over a graph of predictions. Its robust loss takes the place of the user's.

    Args:
        warm_up: the share of the run after which unlabelled rows are their own targets.
    """

    published_decay = 0.99
    tasks = (MultiClass,)

    contrast_weight: Weight = 8.0
    label_weight: Weight = 2.0
    kl_weight: Weight = 2.0
    graph_threshold: Share = 0.4
    bank_size: Count = 480
    warm_up: Share = 0.3

    def build(self, step: Step) -> None:
        self.bank, self.heads = self.keep("bank", QueueHandler(self.bank_size)), self.keep("heads", HeadsHandler())
        width = step.student.features.shape[1]
        self.heads.build(
            step.engine, projector=mlp(width, width, KEY_WIDTH), predictor=mlp(KEY_WIDTH, width, KEY_WIDTH)
        )
        self.teacher.follow("projector", self.heads["projector"])

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        said, views = step.student.logits.softmax(dim=1), torch.cat([self.strong_view(step, n, True) for n in (1, 2)])
        views = step.showing(views, step.all_rows, step.all_rows)
        queries = self.heads["predictor"](self.heads["projector"](step.run(step.network, views, track=False).features))
        keys = self.teacher.pieces["projector"](self.teach(step, views).features)
        queries, keys = (F.normalize(rows).clamp(EDGE, 1 - EDGE).unflatten(0, (2, -1)) for rows in (queries, keys))
        guess = said.detach()
        stored_keys, stored_guesses, _ = self.bank.exchange(keys[0], guess)  # an empty slot agrees with no row
        agreement = guess @ torch.cat([guess, stored_guesses]).T
        first, second = (
            graph_contrast(queries[n] @ torch.cat([keys[1 - n], stored_keys]).T, agreement, self.graph_threshold)
            for n in (0, 1)
        )
        own, other = queries.log_softmax(dim=2), keys.flip(0).log_softmax(dim=2)
        rows = len(said) if step.progress >= self.warm_up else step.labeled
        targets = torch.cat([self.task.targets(step.labels, said.shape[1])[0], guess[step.labeled :]])
        step.supervised = self.label_weight * generalized_cross_entropy(targets[:rows], said[:rows])
        return {
            "contrastive": self.contrast_weight * (first + second) / 2,
            "kl": self.kl_weight * (own.exp() * (own - other)).sum(),
        }
