"""CoMatch: Li, Xiong and Hoi, ICCV 2021."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.arguments import Count, Positive, Share, Weight
from monai_dtsc.handlers import HeadsHandler, QueueHandler, Step
from monai_dtsc.handlers.queues import Ring
from monai_dtsc.losses.consistency import confident
from monai_dtsc.methods.fixmatch import FixMatchHandler
from monai_dtsc.networks import mlp
from monai_dtsc.tasks import MultiClass

KEY_WIDTH, ALIGNED_BATCHES = 64, 32


def graph_loss(first: Tensor, second: Tensor, guess: Tensor, threshold: float, temperature: float) -> Tensor:
    """Rows whose guesses agree should have near embeddings in two views."""
    graph = (guess @ guess.T).fill_diagonal_(1)
    return F.cross_entropy(first @ second.T / temperature, F.normalize(graph * (graph >= threshold), p=1))


@dataclass(kw_only=True, eq=False)
class CoMatchHandler(FixMatchHandler):
    """Guesses, aligned and smoothed over a memory, teach one strong view and shape the embeddings of two.

    Args:
        graph_threshold: the least agreement of two guesses that makes an edge.
        smoothing: the memory's share of a guess.
        memory_batches: how many batches the memory holds.
    """

    strong_views = 2
    tasks = (MultiClass,)

    graph_weight: Weight = 1.0
    graph_threshold: Share = 0.8
    temperature: Positive = 0.2
    smoothing: Share = 0.1
    memory_batches: Count = 5

    def build(self, step: Step) -> None:
        width = step.student.features.shape[1]
        self.heads = self.keep("heads", HeadsHandler())
        self.heads.build(step.engine, projector=mlp(width, width, KEY_WIDTH))
        self.memory = self.keep("memory", QueueHandler(self.memory_batches * len(step.images) * ranks.world_size()))
        self.recent = self.keep("recent", Ring(ALIGNED_BATCHES, step.student.logits))

    @torch.no_grad()
    def guess(self, step: Step, weak: Tensor, keys: Tensor) -> Tensor:
        self.recent.push(ranks.gather_rows(weak).mean(dim=0, keepdim=True))
        aligned = F.normalize(weak / self.recent.rows.sum(dim=0).clamp(min=1e-12), p=1)
        labels = torch.cat([self.task.targets(step.labels, weak.shape[1])[0], aligned])
        stored_keys, stored_labels, filled = self.memory.exchange(keys, labels)
        neighbors = (keys[step.labeled :] @ stored_keys.T / self.temperature).softmax(dim=1) @ stored_labels
        return aligned.lerp(neighbors, self.smoothing * filled.all())

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        weak, strong, _ = self.by_view(step, step.student.logits.log_softmax(dim=1))
        keys = F.normalize(self.heads["projector"](step.student.features))
        guess = self.guess(step, weak.exp(), keys[: len(step.images)])
        _, first, second = self.by_view(step, keys)
        return {
            "pseudo_label": self.weight * F.cross_entropy(strong, guess * confident(guess.log(), self.threshold)),
            "graph": self.graph_weight * graph_loss(first, second, guess, self.graph_threshold, self.temperature),
        }
