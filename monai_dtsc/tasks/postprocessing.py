"""A task's activation, as a MONAI transform."""

from collections.abc import Hashable, Mapping
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform

from monai_dtsc.networks.tap import logits_of
from monai_dtsc.tasks.task import Task


class Probabilitiesd(MapTransform):
    """Turns logits into the task's probabilities. They are float64, so that confident cases do not tie at 1."""

    def __init__(self, keys: KeysCollection, task: Task) -> None:
        super().__init__(keys)
        self.task = task

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        changed = dict(data)
        for key in self.key_iterator(changed):
            changed[key] = self.task.probabilities(logits_of(changed[key]).double())
        return changed
