"""A method in any training loop: a plain one, Ignite's or Lightning's."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer, default_prepare_batch
from monai.utils import CommonKeys
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_dtsc.arguments import Count, checked
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.clock import total_steps
from monai_dtsc.handlers.heads import HeadsHandler
from monai_dtsc.handlers.inputs.batches import images_of, infer
from monai_dtsc.handlers.method import SemiSupervisedHandler
from monai_dtsc.handlers.running_statistics import Values

SMALLEST_LOSS_SCALE = 256  # a GradScaler starts at 65,536, and no one weighs a loss by so much


def _images_and_labels(image_key: str, batch: Any, *arguments: Any) -> Any:
    """The default `prepare_batch`."""
    if isinstance(batch, Mapping):
        batch = [images_of(batch, image_key), batch.get(CommonKeys.LABEL)]
    if isinstance(batch, Tensor) or len(batch) != 2 or not all(isinstance(entry, Tensor) for entry in batch):
        raise InputError(
            "A batch is neither a pair of images and labels, nor a dictionary with a 'label'. Give TrainingLoop a "
            "prepare_batch(batch, device, non_blocking) that returns the network's input and the labels."
        )
    return default_prepare_batch(batch, *arguments)


class TrainingLoop:
    """Trains with a method in a loop of your own. `forward` and `loss` take the place of your network and your loss.

    Teachers, heads and queues follow the optimizer's steps by themselves. Without gradients, as in validation, the
    two calls are just your network and your loss. The method's `state_dict` holds the count of steps.

    Args:
        method: any method, such as `DTSCHandler(unlabeled_loader)`.
        network, optimizer, loss_function, loader: your own.
        max_epochs: with the loader's length, it gives the length of the run, which phases and ramps follow.
        epoch_length: the batches in an epoch, if that is not the loader's length.
        prepare_batch, inferer: as in `SupervisedTrainer`. They make the network's input from a batch, and call it.
        accumulation_steps: the batches for each step of the optimizer.
        scaler: your `GradScaler`, if you use one.

    Example:
        loop = TrainingLoop(DTSCHandler(unlabeled_loader), network, optimizer, loss_function, loader, max_epochs=10)
        for epoch in range(10):
            for images, labels in loader:
                optimizer.zero_grad()
                loop.loss(loop.forward((images, labels)), labels).backward()
                optimizer.step()
    """

    def __init__(
        self,
        method: SemiSupervisedHandler,
        network: nn.Module,
        optimizer: Optimizer,
        loss_function: Callable[..., Tensor],
        loader: Iterable[Any],
        max_epochs: int,
        *,
        epoch_length: int | None = None,
        prepare_batch: Callable[..., Any] | None = None,
        inferer: Any = None,
        accumulation_steps: int = 1,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if "loop" in method.pieces:
            raise InputError("This method already has a TrainingLoop. Make the loop once, before the first epoch.")
        self.method = method
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Lightning wraps it
        # This trainer never runs. It describes the loop to the method's parts, and carries the events to them.
        self._engine: Any = SupervisedTrainer(
            next(network.parameters()).device,
            checked("max_epochs", Count, max_epochs),
            loader,
            network,
            optimizer,
            loss_function,
            epoch_length=checked("epoch_length", Count | None, epoch_length),
            prepare_batch=prepare_batch or partial(_images_and_labels, method.image_key),
            inferer=inferer,
            amp=self._scaler is not None,
            accumulation_steps=checked("accumulation_steps", Count, accumulation_steps),
            decollate=False,
        )
        self._engine.scaler = self._scaler  # type: ignore[assignment]  # MONAI names its CUDA subclass
        self._total = total_steps(self._engine)
        self._count = method.keep("loop", Values(steps=0))
        self._awaits_loss = self._awaits_backward = self._optimizer_has_stepped = False
        self._losses_taken, self._scale = 0, 0.0
        method.attach_parts(self._engine)
        # This hook comes before the teachers' hooks, since a teacher may follow a head.
        optimizer.register_step_post_hook(self._after_optimizer_step)

    def forward(self, batch: Any) -> Any:
        """What the network returns for a labelled batch, which is given as the loader yields it."""
        engine = self._engine
        engine.state.device = device = next(engine.network.parameters()).device
        if not torch.is_grad_enabled():
            return infer(engine, engine.network, batch)
        self._check_calls()
        self._end_step(optimizer_stepped=False)
        self._follow_scaler()
        self._count.steps += 1
        engine.state.iteration, engine.state.batch = self._count.steps, batch
        with torch.autocast(device.type, enabled=False):
            engine.fire_event(Events.ITERATION_STARTED)
            widened = self.method.widen(engine)
        prediction = self.method.narrow(infer(engine, engine.network, widened))
        self._awaits_loss = True
        return prediction

    def loss(self, prediction: Any, labels: Any) -> Tensor:
        """Your loss for what `forward` returned, with the method's terms added. `method.terms` has each by name."""
        supervised = self._engine.loss_function(prediction, labels).mean()
        if not torch.is_grad_enabled():
            return supervised
        if not self._awaits_loss:
            raise InputError("loop.loss needs a new result of loop.forward(batch). Call that in place of the network.")
        self._awaits_loss = False
        loss = self.method.add_losses(supervised)
        if not self._losses_taken and self._scaler is None:
            loss.register_hook(_refuse_scaling)
        self._losses_taken += 1
        self._awaits_backward = True
        return loss

    def close(self) -> None:
        """Take the method's hook off the network, and stop the unlabelled loader. The last step does this itself."""
        self.method.finish()

    def _check_calls(self) -> None:
        """Either mistake would otherwise train without the method, or without its teachers."""
        if self._awaits_loss:
            raise InputError(
                "loop.forward was called twice without loop.loss. Call loop.loss in place of your loss function, and "
                "validate under torch.no_grad()."
            )
        overdue = self._losses_taken >= self._engine.accumulation_steps and not self._optimizer_has_stepped
        if overdue and self._scaler is None:  # a scaler may skip the first steps
            raise InputError(
                f"The optimizer has not stepped after {self._losses_taken} batches. Give TrainingLoop the optimizer "
                "that your loop steps, and accumulation_steps if you accumulate gradients."
            )

    def _after_optimizer_step(self, *_: Any) -> None:
        self._optimizer_has_stepped = True
        self._end_step(optimizer_stepped=True)

    def _end_step(self, optimizer_stepped: bool) -> None:
        """The backward pass is known to be over once the optimizer has stepped, or the next batch has come."""
        if not self._awaits_backward:
            return
        self._awaits_backward = False
        self._engine.state.optimizer_steps_now = optimizer_stepped
        self._engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self._engine.fire_event(Events.ITERATION_COMPLETED)
        if self._count.steps == self._total:
            self.close()

    def _follow_scaler(self) -> None:
        """After an overflow a scaler skips the optimizer's step and lowers its scale. The heads skip that step too."""
        if self._scaler is None:
            return
        before, self._scale = self._scale, self._scaler.get_scale()
        if self._scale < before:
            for piece in self.method.pieces.values():
                if isinstance(piece, HeadsHandler):
                    piece.zero_grad()


def _refuse_scaling(gradient: Tensor) -> None:
    if gradient >= SMALLEST_LOSS_SCALE:
        raise InputError("The loss is scaled, so the method's heads need your GradScaler. Give TrainingLoop scaler=.")
