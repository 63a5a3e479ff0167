"""The default `key_metric`."""

from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric
from monai.handlers import from_engine
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.metrics import mean_auc
from monai_dtsc.tasks.task import Task


class MeanAUC(Metric):
    """The mean AUC over the classes for which it is defined, or NaN. MONAI's `ROCAUC` is NaN once a class is absent.

    It reads each case's probabilities from "pred", in an evaluator that decollates.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        super().__init__(from_engine(["pred", "label"]))

    def reset(self) -> None:
        self._rows: list[tuple[Tensor, Tensor]] = []

    def iteration_completed(self, engine: Any) -> None:
        self.update(self._output_transform(engine.state.output))

    def update(self, output: Any) -> None:
        probabilities, labels = (torch.stack([torch.as_tensor(row) for row in rows]).cpu() for rows in output)
        wanted, known = self.task.targets(labels, probabilities.shape[1])
        self._rows.append((probabilities, torch.where(known > 0, wanted, -1)))

    def compute(self) -> float:
        rows = [batch for share in ranks.gather_objects(self._rows) for batch in share]
        return mean_auc(*(np.concatenate(column) for column in zip(*rows, strict=True)))
