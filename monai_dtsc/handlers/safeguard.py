"""The supervised baseline, trained beside a method so that the better of the two can be kept."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from monai_dtsc.handlers.heads import HeadsHandler
from monai_dtsc.handlers.step import Step
from monai_dtsc.handlers.teacher import EMATeacherHandler
from monai_dtsc.networks import clean_copy
from monai_dtsc.networks.tap import plain

LABELS_ALONE = "labels alone"
BASELINE_DECAY = 0.9


class SafeguardHandler(HeadsHandler):
    """A copy of the untrained student takes the batches, views and rates of a `supervised` run. It teaches nothing.

    Add it to a method with `method.add_companion("safeguard", SafeguardHandler())`.
    """

    def start(self, engine: Any) -> None:
        self.attach(engine)
        self.build(engine, baseline=clean_copy(engine.network).train())
        self.average = self.keep("average", EMATeacherHandler(BASELINE_DECAY))
        self.average.follow("network", self["baseline"])
        self.pieces["optimizer"].register_step_post_hook(lambda *_: self.average.update(engine.state.iteration))

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        prediction = step.infer(self["baseline"], step.view(0, images=step.labeled_images))
        loss = step.engine.loss_function(tree_map_only(Tensor, Tensor.float, prediction), step.prepared[1])
        return {"labels_alone": plain(loss).mean()}

    def networks(self) -> dict[str, nn.Module]:
        return {f"{LABELS_ALONE}, averaged": self.average.network, LABELS_ALONE: self["baseline"]}
