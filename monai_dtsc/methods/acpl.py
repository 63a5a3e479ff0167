"""ACPL: Liu, Tian, Chen, Liu, Belagiannis and Carneiro, CVPR 2022."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks import eval_mode
from torch import Tensor
from torch.utils.data import Subset

from monai_dtsc import ranks
from monai_dtsc.arguments import Count, Share
from monai_dtsc.handlers import Step, Values, WithTeacher
from monai_dtsc.handlers.inputs.batches import labels_of
from monai_dtsc.handlers.inputs.cases import Cases
from monai_dtsc.losses.consistency import cross_entropy
from monai_dtsc.transforms.perturb import per_row


def informative_mixup(density: Tensor, guess: Tensor, neighbors: Tensor) -> Tensor:
    """The further a case lies from the anchors, the more its neighbours' labels count against the teacher's guess."""
    return neighbors.lerp(guess, per_row(density, guess))


def _nearest(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    similarities, indices = zip(
        *((rows @ keys.T).topk(min(count, len(keys))) for rows in queries.split(256)), strict=True
    )
    return torch.cat(similarities), torch.cat(indices)


def choose(keys: Tensor, guess: Tensor, anchors: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The cases furthest from the anchors, their labels, and which of them become anchors."""
    from sklearn.mixture import GaussianMixture

    similarity, near = _nearest(keys, anchors, count)
    density = similarity.mean(dim=1)
    density = (density - density.min()) / (density.max() - density.min()).clamp(min=1e-12)
    parts = torch.from_numpy(GaussianMixture(3, random_state=0).fit_predict(density[:, None].double().numpy()))
    chosen = (parts == parts[density.argmin()]).nonzero()[:, 0]
    back = _nearest(anchors, keys, count)[1]
    mutual = torch.stack([(back[near[case]] == case).sum() for case in chosen])
    neighbors = F.embedding_bag(near[chosen], labels.flatten(1)).view_as(guess[chosen])
    return chosen, informative_mixup(density[chosen], guess[chosen], neighbors), mutual == mutual.min()


@dataclass(kw_only=True, eq=False)
class ACPLHandler(WithTeacher):
    """Rounds of self-training. Each adds the cases least like the anchors to the training set, with a fixed label.

    Args:
        warm_up: the share of the run before the first round. The rounds share the rest.
        neighbors: K.
    """

    published_decay = 0.99

    rounds: Count = 5
    warm_up: Share = 2 / 7
    neighbors: Count = 50

    def add_parts(self) -> None:
        super().add_parts()
        self.pool = Cases(self.unlabeled_loader, type(self).__name__)
        self.labeled: Any = None
        none = torch.zeros(0, dtype=torch.long)
        self.added = self.keep("added", Values(rounds=0, cases=none, labels=none.float(), anchors=none.bool()))

    def rehearse(self) -> int:
        scored, self.rounds, self.warm_up = self.rounds * len(self.pool), 1, 0
        self.pool.cases = Subset(self.pool.cases, range(min(64, len(self.pool))))
        return scored

    def _read(self, step: Step, cases: Cases) -> tuple[Tensor, Tensor]:
        """The teacher's unit features and probabilities for unperturbed cases."""
        outputs = []
        for indices in torch.arange(len(cases)).split(len(step.images)):
            images, _ = step.joined([cases.batch(indices)])
            outputs.append([part.cpu() for part in self.teach(step, images)])
        logits, features = map(torch.cat, zip(*outputs, strict=True))
        return F.normalize(features), self.task.choices(logits).exp()

    def _round(self, step: Step) -> tuple[Tensor, ...]:
        added = self.added
        waiting = (~torch.isin(torch.arange(len(self.pool)), added.cases)).nonzero()[:, 0]
        if len(waiting) < 3:
            return added.cases, added.labels, added.anchors
        with eval_mode(self.teacher.network):
            (anchors, said), (keys, guess) = self._read(step, self.labeled), self._read(step, self.pool)
        batches = map(self.labeled.batch, torch.arange(len(self.labeled)).split(len(step.images)))
        labels = self.task.known_or(torch.cat([labels_of(step.prepare(batch)).cpu() for batch in batches]), said)
        anchors = torch.cat([anchors, keys[added.cases[added.anchors]]])
        labels = torch.cat([labels, added.labels[added.anchors]])
        chosen, labels, lonely = choose(keys[waiting], guess[waiting], anchors, labels, self.neighbors)
        return (
            torch.cat([added.cases, waiting[chosen]]),
            torch.cat([added.labels, labels]),
            torch.cat([added.anchors, lonely]),
        )

    def trains_on_unlabeled(self, step: Step) -> bool:
        return len(self.added.cases) > 0

    def student_input(self, step: Step) -> Tensor:
        added = self.added
        self.labeled = self.labeled or Cases(step.engine.data_loader, type(self).__name__)
        if step.progress >= self.warm_up + (1 - self.warm_up) * added.rounds / self.rounds:
            added.cases, added.labels, added.anchors = ranks.on_first(lambda: self._round(step))
            added.rounds += 1
        if not self.trains_on_unlabeled(step):
            return step.labeled_view(0)
        random, rows = np.random.default_rng(step.seed_for("cases")), len(step.images) - step.labeled
        self.drawn = random.integers(len(added.cases), size=(rows, ranks.world_size()))[:, ranks.rank()]
        images, layout = step.joined([step.batch, self.pool.batch(added.cases[self.drawn])])
        return step.view(0, images=images, layout=layout)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        if not (count := len(self.added.cases)):
            return {}
        share, student = count / (count + len(self.labeled)), self.task.choices(step.student.logits[step.labeled :])
        step.supervised = (1 - share) * step.supervised
        return {"pseudo_label": share * cross_entropy(self.added.labels[self.drawn].to(student).log(), student)}
