"""Mixed precision and memory layout."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.utils import apply_to_tensor
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monai_dtsc import ranks
from monai_dtsc.networks.classifier import Classifier
from monai_dtsc.networks.depthwise import QuickDepthwise
from monai_dtsc.networks.graphs import Replays

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def bf16_is_sound(network: Callable[..., Any], inputs: Tensor) -> bool:
    """On a CPU, torch's bfloat16 gradients can be garbage in 3D convolutions, and in 2D ones over a single pixel."""
    if inputs.device.type != "cpu":
        return True
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return min(inputs.shape[2:4], default=0) >= 32 and not any(isinstance(module, nn.Conv3d) for module in modules)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=_CHANNELS_LAST.get(tensor.ndim, torch.preserve_format))


def to_channels_last(network: nn.Module) -> nn.Module:
    for parameter in network.parameters():
        parameter.data = _channels_last(parameter.data)
    return network


class AutocastInferer(Inferer):
    """Runs the network channels-last, and in bfloat16 if `enabled` and sound. The result is float32.

    The trainer's own `amp` does nothing on a CPU. Where bfloat16 is not used, an autocast around the call still holds.

    Args:
        enabled: bfloat16.
        graphs: on one GPU, once attached to the trainer, replay the passes of a `Classifier` as CUDA graphs.
    """

    def __init__(self, enabled: bool = True, graphs: bool = False) -> None:
        self.enabled, self.graphs = enabled, graphs
        self._replays: Replays | None = None

    def attach(self, engine: Engine) -> None:
        """Follow the trainer's steps, which `graphs` needs."""
        if not engine.has_event_handler(self.next_step, Events.GET_BATCH_COMPLETED):
            engine.add_event_handler(Events.GET_BATCH_COMPLETED, self.next_step)  # before any handler's own pass
            engine.add_event_handler(Events.COMPLETED, self.finish)

    def next_step(self) -> None:
        if self.graphs and ranks.world_size() == 1:
            self._replays = self._replays or Replays()
            self._replays.next_step()

    def finish(self) -> None:
        self._replays = None

    def __call__(self, inputs: Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bf16, inputs = self.enabled and bf16_is_sound(network, inputs), _channels_last(inputs)
        learning = isinstance(network, Classifier | DistributedDataParallel) and torch.is_grad_enabled()
        # A recording is made in bfloat16 or in float32, so it cannot follow another autocast.
        replays = self._replays if inputs.is_cuda and (bf16 or not torch.is_autocast_enabled("cuda")) else None
        with torch.autocast(inputs.device.type, torch.bfloat16) if bf16 else nullcontext():
            if replays and type(network) is Classifier and not network._forward_hooks:
                return network.head(replays(network.backbone, network.normalize(inputs), bf16)).float()
            with QuickDepthwise() if learning and inputs.is_cpu else nullcontext():
                return apply_to_tensor(network(inputs, *args, **kwargs), Tensor.float)
