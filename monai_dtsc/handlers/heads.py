"""Training a method's own modules beside the user's network."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from ignite.engine import Engine
from monai.engines import IterationEvents
from torch import nn
from torch.optim import Optimizer

from monai_dtsc import ranks
from monai_dtsc.handlers.stateful import StatefulHandler
from monai_dtsc.networks import unwrap


def _optimizer_steps_now(engine: Any) -> bool:
    if hasattr(engine.state, "optimizer_steps_now"):  # a TrainingLoop has seen it
        return engine.state.optimizer_steps_now
    place = (engine.state.iteration - 1) % engine.state.epoch_length + 1
    return place % engine.accumulation_steps == 0 or place == engine.state.epoch_length


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings. A momentum that a scheduler is cycling is left out, since it holds for one step only."""
    cycled = ("momentum", "betas") if "max_momentum" in group else ()
    return {key: value for key, value in group.items() if key not in ("params", "param_names", *cycled)}


def _parameter_groups(modules: Iterable[nn.Module], engine: Any) -> dict[int | None, dict[str, Any]]:
    """The groups for `modules`, each under the number of the user's group that it follows, and heads under None.

    In a copy of the student, each parameter follows its original. It is frozen if the user does not train that one.
    """
    student, originals = unwrap(engine.network), engine.optimizer.param_groups
    numbers = {parameter: number for number, group in enumerate(originals) for parameter in group["params"]}
    groups: dict[int | None, dict[str, Any]] = {}
    for module in modules:
        if _shapes(module) != _shapes(student):
            groups.setdefault(None, {"params": []})["params"].extend(module.parameters())
            continue
        for name, parameter in module.named_parameters():
            number = numbers.get(student.get_parameter(name))
            if number is None:
                parameter.requires_grad_(False)
            else:
                groups.setdefault(number, {**_options(originals[number]), "params": []})["params"].append(parameter)
    return groups


def _regroup(heads: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A stored state that has all of `heads` in one group, as 0.3.0 wrote it, in the groups of `optimizer`."""
    places = {parameter: place for place, parameter in enumerate(heads.parameters())}
    stored, wanted = (
        [len(group["params"]) for group in each] for each in (state["param_groups"], optimizer.param_groups)
    )
    if stored == wanted or stored != [len(places)]:
        return state
    groups = [group | {"params": [places[each] for each in group["params"]]} for group in optimizer.param_groups]
    trained = {place for group in groups for place in group["params"]}
    return {
        "state": {place: each for place, each in state["state"].items() if place in trained},
        "param_groups": groups,
    }


class HeadsHandler(StatefulHandler):
    """Trains heads or second networks with an optimizer of the user's kind, learning rate, scaler and accumulation.

    A copy of the student keeps the user's parameter groups, and any other module learns at their highest rate.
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
        groups = _parameter_groups(modules.values(), engine)
        self._sources = list(groups)
        optimizer = kind(list(groups.values()), **options)
        optimizer.register_load_state_dict_pre_hook(partial(_regroup, heads))
        self.keep("optimizer", optimizer)

    def stop(self) -> None:
        """Keep the modules as they are, and free their optimizer."""
        self.pieces.pop("optimizer", None)

    def zero_grad(self) -> None:
        if "optimizer" in self.pieces:
            self.pieces["optimizer"].zero_grad(set_to_none=True)  # or Adam would go on moving an idle head

    def _step(self, engine: Any) -> None:
        if "optimizer" not in self.pieces or not _optimizer_steps_now(engine):
            return
        optimizer, heads = self.pieces["optimizer"], self.pieces["modules"]
        gradients = [parameter.grad for parameter in heads.parameters() if parameter.grad is not None]
        if not gradients:
            return
        ranks.average(gradients)
        ranks.copy_from_first([buffer for buffer in heads.buffers() if buffer.is_floating_point()])
        rates = [group["lr"] for group in engine.optimizer.param_groups]
        for group, source in zip(optimizer.param_groups, self._sources, strict=True):
            group["lr"] = self.pace * (max(rates) if source is None else rates[source])
        if engine.amp and engine.scaler is not None:
            engine.scaler.step(optimizer)
        else:
            optimizer.step()
        self.zero_grad()
