"""The networks of timm, by their own names or as a repository describes them."""

import inspect
from pathlib import Path
from typing import Any

from torch import nn

from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.networks.encoders.architecture import IMAGENET, Architecture
from monai_dtsc.networks.encoders.repository import Repository
from monai_dtsc.networks.weights import State, build_from_file

_SET_BY_THE_DATA = ("in_chans", "num_classes", "dynamic_img_size")


def build_timm(
    name: str, in_channels: int, size: tuple[int, ...], state: State | None, download: bool = False, **options: Any
) -> nn.Module:
    """The network with the weights in `state`, or with timm's own if `download`, or else with random ones."""
    import timm

    options |= {"in_chans": in_channels, "num_classes": 0}
    if "img_size" in options or getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    if state is not None:
        if not state:  # timm would download its own
            raise ValueError("it holds no tensors")
        overlay = options.get("pretrained_cfg_overlay", {})
        options["pretrained_cfg_overlay"] = overlay | {"state_dict": state, "custom_load": False}
    return timm.create_model(name, pretrained=download or state is not None, **options)


def describe(repository: Repository, config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Architecture`, from the config.json that timm writes."""
    import timm

    name, arguments = config["architecture"], config.get("model_args") or {}
    usual = timm.models.get_pretrained_cfg(name)
    inputs = IMAGENET | (usual.to_dict() if usual else {}) | config.get("pretrained_cfg", config)
    return {
        "library": "timm",
        "name": name,
        "arguments": {key: value for key, value in arguments.items() if key not in _SET_BY_THE_DATA},
        "channels": arguments.get("in_chans") or inputs.get("input_size", [3])[0],
        "mean": inputs["mean"],
        "std": inputs["std"],
    }


def create(
    architecture: Architecture, in_channels: int, size: tuple[int, ...], weights: Repository | Path | None
) -> nn.Module:
    import timm

    name = architecture.name
    if not timm.is_model(name):
        raise unknown("timm architecture", name, timm.list_models())
    # The factory's own arguments could name files or addresses. All others go to the network's constructor.
    reserved = {*inspect.signature(timm.create_model).parameters, "features_only", "pruned", "download"}
    if refused := sorted(reserved & architecture.arguments.keys()):
        raise InputError(f"The arguments of {name} hold {some(refused)}, which describes no architecture. Remove that.")
    overlay = {
        "mean": architecture.mean,
        "std": architecture.std,
        "input_size": (architecture.channels, *size),
        "num_classes": 1,  # unlike ours, so that timm drops any classifier in the file
    }

    def build(state: State | None) -> nn.Module:
        return build_timm(name, in_channels, size, state, pretrained_cfg_overlay=overlay, **architecture.arguments)

    if isinstance(weights, Repository):
        weights = weights.file("model.safetensors", "pytorch_model.bin")
    return build(None) if weights is None else build_from_file(build, weights, name)
