"""The kernel's gradient in a depthwise convolution over a small map, which torch is slow at on a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

MAX_PIXELS = 64  # the work here grows with their square


@cache
def _taps(length: int, kernel: int) -> Tensor:
    """(output place, input place, tap): 1 where that tap of a centred kernel joins the two places."""
    places = torch.arange(length)
    return ((places - places[:, None] + kernel // 2)[..., None] == torch.arange(kernel)).float()


@cache
def _taps_2d(sides: torch.Size, kernel: torch.Size) -> Tensor:
    """(pairs of pixels, taps)"""
    return torch.einsum("aik,bjl->abijkl", *map(_taps, sides, kernel)).flatten(4).flatten(0, 3)


class _KernelGradient(torch.autograd.Function):
    """Passes on the result of a convolution with a detached kernel and bias, and gives those two their gradients."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.mark_dirty(result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            after, before = (  # (channels, rows, pixels)
                each.flatten(2).transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
                for each in (slope, maps)
            )
            kernel = (after.mT @ before).flatten(1) @ _taps_2d(maps.shape[2:], weight.shape[2:])
        return slope, None, kernel.view_as(weight), after.sum(dim=(1, 2)) if ctx.needs_input_grad[3] else None


class QuickDepthwise(TorchFunctionMode):
    """Within it, such convolutions give the same result, and the same gradients sooner."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7 and torch.is_grad_enabled():
            maps, weight, bias, stride, padding, dilation, groups = args
            if (
                weight.requires_grad
                and type(maps) is Tensor
                and maps.ndim == 4
                and groups == len(weight) == maps.shape[1]
                and maps.shape[2:].numel() <= MAX_PIXELS
                and stride == dilation == (1, 1)
                and padding == tuple((side - 1) / 2 for side in weight.shape[2:])
            ):
                result = func(maps, weight.detach(), None if bias is None else bias.detach(), *args[3:])
                return _KernelGradient.apply(result, maps.detach(), weight, bias)
        return func(*args, **kwargs or {})
