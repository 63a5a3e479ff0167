"""Small state of a method: running statistics of the batches so far, alike on all ranks."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from monai_dtsc import ranks


class Values(SimpleNamespace):
    """Tensors and numbers as attributes, to `keep` in a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value.to(getattr(self, name).device, copy=True) if torch.is_tensor(value) else value)


class RunningMean:
    """A moving average of rows, from `start`. With a `decay` of 1 it is their plain mean, and `start` is one batch."""

    def __init__(self, start: Tensor, decay: float = 1.0) -> None:
        self.decay, self._values = decay, Values(mean=start, batches=1)
        self.state_dict, self.load_state_dict = self._values.state_dict, self._values.load_state_dict

    def update(self, rows: Tensor) -> Tensor:
        values = self._values
        values.batches += 1
        share = 1 / values.batches if self.decay == 1 else 1 - self.decay
        values.mean = values.mean.lerp(ranks.gather_rows(rows.detach()).mean(dim=0), share)
        return values.mean
