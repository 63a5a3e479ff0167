"""SemiCVT: Huang et al., CVPR 2023. Adapted from segmentation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import HeadsHandler, Step, WithTeacher
from monai_dtsc.networks import Output, sibling
from monai_dtsc.tasks import MultiClass


def _graphs(features: Tensor, logits: Tensor) -> list[Tensor]:
    """Each class's graph of the rows and its centre, and then the graph of the centres."""
    centres = F.normalize(logits.detach().softmax(dim=1).T, p=1) @ features
    nodes = torch.cat([features.expand(len(centres), -1, -1), centres[:, None]], dim=1)  # (classes, rows + 1, width)
    within = F.elu((nodes @ nodes.mT).softmax(dim=-1) @ nodes)
    between = (within[:, -1] @ within[:, -1].T).softmax(dim=-1) @ within[:, -1]
    return [F.layer_norm(graph, graph.shape[-1:]) for graph in (within, between)]


def class_graph_loss(student: Output, teacher: Output) -> Tensor:
    pairs = zip(_graphs(student.features, student.logits), _graphs(teacher.features, teacher.logits), strict=True)
    return torch.stack([F.mse_loss(*pair) for pair in pairs]).sum()


@dataclass(kw_only=True, eq=False)
class SemiCVTHandler(WithTeacher):
    """Two streams learn their teachers' joint guess, and each the class graphs of the other's teacher.

    Args:
        kept: the share of unlabelled rows, the most certain, that counts at first. It rises to 1.
        reinitialize: what the second stream does not copy from the user's network: the "head", or "all".
    """

    published_decay = 0.99
    tasks = (MultiClass,)

    weight: Weight = 1.0
    graph_weight: Weight = 0.1
    kept: Share = 0.8
    warm_up: Share = 0.01
    reinitialize: str = "head"

    def build(self, step: Step) -> None:
        self.others, width = self.keep("others", HeadsHandler()), step.student.features.shape[1]
        projections = {name: nn.Linear(width, width, bias=False) for name in ("projection0", "projection1")}
        for projection in projections.values():
            nn.init.eye_(projection.weight)
        self.others.build(step.engine, network2=sibling(step.network, self.reinitialize), **projections)
        self.teacher.follow("network2", self.others["network2"])

    def trains_on_unlabeled(self, step: Step) -> bool:
        return step.progress >= self.warm_up

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        students, labeled = [step.student, step.run(self.others["network2"], step.student_view)], step.labeled
        step.supervised = step.supervised / 2
        terms = {"supervised2": self.task(students[1].logits[:labeled], step.labels) / 2}
        if not self.trains_on_unlabeled(step):
            return terms
        view = step.view(1)
        teachers = [self.teach(step, view), step.run(self.teacher.pieces["network2"], view)]
        guesses = torch.stack([teacher.logits[labeled:].softmax(dim=1) for teacher in teachers])
        count = max(1, round(guesses.shape[1] * (self.kept + (1 - self.kept) * step.progress)))
        certain = torch.special.entr(guesses).sum(dim=2).topk(count, largest=False).indices
        labels, taught, graphs = guesses.mean(dim=0).argmax(dim=1), [], []
        for n, (logits, features) in enumerate(students):
            taught.append(F.cross_entropy(logits[labeled:][certain[n]], labels[certain[n]]))
            graphs.append(class_graph_loss(Output(logits, self.others[f"projection{n}"](features)), teachers[1 - n]))
        return terms | {
            "pseudo_label": self.weight * torch.stack(taught).mean(),
            "graph": self.graph_weight * torch.stack(graphs).mean(),
        }

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {"teacher2": self.teacher.pieces["network2"]}
