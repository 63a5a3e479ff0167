"""Replaying a backbone's passes as CUDA graphs. Launching its kernels one by one takes longer than running them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.nn.modules.batchnorm import _NormBase

STEPS_BEFORE_RECORDING = 2


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A pass that waits for the device cannot be recorded. Here it raises while that still does no harm."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Recording:
    """One forward pass, and its backward pass if it learns. A replay reads the parameters where they are.

    `torch.cuda.make_graphed_callables` fails beside a loader's pinning thread, moves batch norm's statistics as it
    warms up, and overwrites accumulated gradients.
    """

    def __init__(self, backbone: nn.Module, images: Tensor, bf16: bool) -> None:
        self.images = images.clone()
        learning = {name: p for name, p in backbone.named_parameters() if p.requires_grad and torch.is_grad_enabled()}
        self.parameters = list(learning.values())
        # New leaves on the same memory: autograd ties the real ones to the stream of their earlier passes.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in learning.items()}

        def forward(**buffers: Tensor) -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
                return functional_call(backbone, leaves | buffers, self.images)

        def backward(features: Tensor, slope: Tensor) -> Sequence[Tensor | None]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(features, list(leaves.values()), slope, retain_graph=True, allow_unused=True)

        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.random.fork_rng([images.device]), _refusing_to_wait():
            trial = forward(**{name: buffer.clone() for name, buffer in backbone.named_buffers()})
            if leaves:
                backward(trial, torch.zeros_like(trial))
        torch.cuda.synchronize()
        self.slope = torch.zeros_like(trial)
        del trial

        record = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with record(self.forward):
            self.features = forward()
        if leaves:
            with record(self.backward, pool=self.forward.pool()):
                self.gradients = backward(self.features, self.slope)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.recording = recording
        recording.images.copy_(images)
        recording.forward.replay()
        return recording.features.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        recording.slope.copy_(slope)
        recording.backward.replay()
        copies = iter(torch._foreach_mul([each for each in recording.gradients if each is not None], 1))
        return None, None, *(None if each is None else next(copies) for each in recording.gradients)


@dataclass
class _Pass:
    steps: int = 0
    recording: Recording | None = None


class Replays:
    """Records each pass that recurs in step after step, and frees it at the first step without it."""

    def __init__(self) -> None:
        self._before: dict[Any, _Pass] = {}
        self._now: dict[Any, _Pass] = {}
        self._patience = STEPS_BEFORE_RECORDING

    def next_step(self) -> None:
        if any(each.recording for each in self._before.values()):  # so changing shapes soon stop being recorded
            self._patience *= 2
        self._before, self._now = self._now, {}

    def __call__(self, backbone: nn.Module, images: Tensor, bf16: bool) -> Tensor:
        modules = list(backbone.modules())
        if images.requires_grad or any(module._forward_hooks or module._forward_pre_hooks for module in modules):
            return backbone(images)
        modes = tuple((module.training, isinstance(module, _NormBase) and module.momentum) for module in modules)
        learning = torch.is_grad_enabled() and tuple(
            (p.data_ptr(), p.requires_grad) for module in modules for p in module._parameters.values() if p is not None
        )
        kind = (backbone, images.shape, images.dtype, bf16, modes, learning)
        key = next((kind, turn) for turn in count() if (kind, turn) not in self._now)  # each keeps its own activations
        this = self._now[key] = self._before.pop(key, _Pass())
        this.steps += 1
        if this.recording is None and this.steps == self._patience + 1:
            try:
                this.recording = Recording(backbone, images, bf16)
            except RuntimeError:  # it waits for the device, or there is no memory for a recording
                this.recording = None
        if this.recording is None:
            return backbone(images)
        return _Replay.apply(this.recording, images, *this.recording.parameters)
