"""Training a method's own modules beside the user's network."""

import inspect
from typing import Any

from ignite.engine import Engine
from monai.engines import IterationEvents
from torch import nn

from monai_dtsc import ranks
from monai_dtsc.handlers.stateful import StatefulHandler


def _optimizer_steps_now(engine: Any) -> bool:
    place = (engine.state.iteration - 1) % engine.state.epoch_length + 1
    return place % engine.accumulation_steps == 0 or place == engine.state.epoch_length


class HeadsHandler(StatefulHandler):
    """Trains heads or second networks with an optimizer of the user's kind, learning rate, scaler and accumulation.

    A group added to the user's own optimizer would break their scheduler and checkpoints.

    Attributes:
        pace: multiplies that learning rate.
    """

    pace = 1.0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._step)

    def __getitem__(self, name: str) -> nn.Module:
        return self.pieces["modules"][name]

    def build(self, engine: Any, **modules: nn.Module) -> None:
        heads = self.keep("modules", nn.ModuleDict(modules).to(engine.state.device))
        ranks.copy_from_first(list(heads.parameters()))
        kind = type(engine.optimizer)
        accepted = inspect.signature(kind).parameters
        options = {key: value for key, value in engine.optimizer.defaults.items() if key in accepted}
        self.keep("optimizer", kind(heads.parameters(), **options))

    def stop(self) -> None:
        """Keep the modules as they are, and free their optimizer."""
        self.pieces.pop("optimizer", None)

    def _step(self, engine: Any) -> None:
        if "optimizer" not in self.pieces or not _optimizer_steps_now(engine):
            return
        optimizer, heads = self.pieces["optimizer"], self.pieces["modules"]
        gradients = [parameter.grad for parameter in heads.parameters() if parameter.grad is not None]
        if not gradients:
            return
        ranks.average(gradients)
        ranks.copy_from_first([buffer for buffer in heads.buffers() if buffer.is_floating_point()])
        optimizer.param_groups[0]["lr"] = self.pace * max(group["lr"] for group in engine.optimizer.param_groups)
        if engine.amp and engine.scaler is not None:
            engine.scaler.step(optimizer)
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none=True)  # or Adam would go on moving an idle head
