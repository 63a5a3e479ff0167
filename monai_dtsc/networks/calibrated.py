"""Calibrating a network's logits without touching its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monai_dtsc.networks.tap import logits_of


def _calibrate(network: Any, inputs: Any, output: Any) -> Tensor:
    return logits_of(output) / network.calibration_temperature + network.calibration_offsets


def uncalibrated(network: nn.Module) -> nn.Module:
    """Undo `calibrated`, if it was done."""
    for key in [key for key, hook in network._forward_hooks.items() if hook is _calibrate]:
        del network._forward_hooks[key], network.calibration_temperature, network.calibration_offsets
    return network


def calibrated(network: nn.Module, temperature: Sequence[float], offsets: Sequence[float]) -> nn.Module:
    """Make `network` return logits / temperature + offsets, class by class. Its `state_dict` stays as it was."""
    device = next(uncalibrated(network).parameters()).device
    for name, value in (("calibration_temperature", temperature), ("calibration_offsets", offsets)):
        network.register_buffer(name, torch.tensor(value, dtype=torch.float32, device=device), persistent=False)
    network.register_forward_hook(_calibrate)
    return network
