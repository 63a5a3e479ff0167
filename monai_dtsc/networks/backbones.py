"""2D feature extractors by name, and their pretrained weights. docs/encoders.md lists the kinds of name."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from monai_dtsc.errors import InputError, option, unknown
from monai_dtsc.networks.encoders import from_timm, from_transformers
from monai_dtsc.networks.encoders.architecture import Architecture
from monai_dtsc.networks.encoders.repository import Repository
from monai_dtsc.networks.weights import State, build_from_file

log = logging.getLogger(__name__)
CVT_REPOSITORY = "microsoft/cvt-13"
_LIBRARIES: dict[str, Any] = {"timm": from_timm, "transformers": from_transformers}


class SmallNet(nn.Sequential):
    """Four convolutions, for the demonstration data. It has no pretrained weights."""

    num_features = 64

    def __init__(self, in_channels: int) -> None:
        widths = [in_channels, 16, 32, 48, self.num_features]
        layers: list[nn.Module] = []
        for inputs, outputs in zip(widths, widths[1:], strict=False):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def maps(self, images: Tensor) -> list[Tensor]:
        maps = []
        for layer in self:
            images = layer(images)
            if isinstance(layer, nn.ReLU):
                maps.append(images)
        return maps

    def group_matcher(self, coarse: bool = True) -> Callable[[str], int]:
        return lambda name: int(name.partition(".")[0]) // 3  # a convolution, its norm and its activation


class CvT13(nn.Module):
    """The convolutional vision transformer of DT-SC's pneumonia experiments, from `transformers`."""

    num_features = 384

    def __init__(self, in_channels: int) -> None:
        from transformers import CvtConfig, CvtModel

        super().__init__()
        self.cvt = CvtModel(CvtConfig(num_channels=in_channels))  # the default configuration is CvT-13
        self.layernorm = nn.LayerNorm(self.num_features)

    def forward(self, images: Tensor) -> Tensor:
        return self.layernorm(self.cvt(images).cls_token_value).mean(dim=1)

    def maps(self, images: Tensor) -> list[Tensor]:
        return list(self.cvt(images, output_hidden_states=True).hidden_states)

    def group_matcher(self, coarse: bool = True) -> dict[str, str]:
        return {"stem": r"cvt\.encoder\.stages\.0\.embedding", "stages": r"cvt\.encoder\.stages\.(\d+)"}


def _build(name: str, in_channels: int, size: tuple[int, ...], state: State | None) -> nn.Module:
    """A built-in backbone with the weights in `state`, or else with random ones."""
    if name != "cvt13":
        return from_timm.build_timm(name, in_channels, size, state)
    network = CvT13(in_channels)
    if state is not None:
        network.load_state_dict(from_transformers.with_first_layer_adapted(state, network), strict=False)
    return network


def _pretrained(name: str, in_channels: int, size: tuple[int, ...]) -> nn.Module:
    import timm
    from huggingface_hub import hf_hub_download

    try:
        if name != "cvt13":
            return from_timm.build_timm(name, in_channels, size, None, download=True)
        file = Path(hf_hub_download(CVT_REPOSITORY, "model.safetensors"))
        return build_from_file(partial(_build, name, in_channels, size), file, name)
    except Exception as error:
        repository = (
            CVT_REPOSITORY if name == "cvt13" else getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", "")
        )
        raise InputError(
            f"Cannot load the pretrained weights into backbone '{name}' ({str(error).strip()[:120]}). "
            f"Fetch model.safetensors from https://huggingface.co/{repository or 'timm'} and give "
            f"--backbone {name} --weights FILE, or start from random weights with --pretrained false."
        ) from error


def is_built_in(name: str) -> bool:
    """Whether the name alone tells the architecture."""
    if name in ("small", "cvt13"):
        return True
    import timm

    return "/" not in name and timm.is_model(name)


def _repository(name: str) -> Repository:
    import timm

    if repository := Repository.named(name):
        return repository
    if Path(name).is_file():
        raise InputError(f"backbone: {name} is a file. Give the folder with its config.json, or give it as --weights.")
    if "/" in name or ":" in name:
        raise InputError(f"backbone: '{name}' is neither a folder nor OWNER/NAME on Hugging Face. Check the spelling.")
    raise unknown("backbone", name, [*timm.list_models(), "cvt13", "small"])


def look_up(name: str) -> Architecture | None:
    """The architecture in a repository on Hugging Face or in a folder. A built-in backbone needs none."""
    if is_built_in(name):
        return None
    repository = _repository(name)
    config = repository.config()
    if "architecture" not in config and "model_type" not in config:
        raise InputError(
            f"backbone: the config.json of {repository.place} is not that of a timm or transformers model. "
            "Give the network's timm name as --backbone, and its file as --weights."
        )
    try:
        fields = _LIBRARIES["timm" if "architecture" in config else "transformers"].describe(repository, config)
    except InputError:
        raise
    except Exception as error:
        raise repository.cannot_load(error) from error
    return Architecture.of(fields | {"repository": None if repository.is_folder else repository.place}, name)


def _published(
    name: str, in_channels: int, size: tuple[int, ...], weights: str | None, architecture: Architecture
) -> nn.Module:
    source = _repository(name) if weights == "pretrained" else Path(weights) if weights else None
    network = _LIBRARIES[architecture.library].create(architecture, in_channels, size, source)
    if source:
        mean, std = ([round(value, 3) for value in values] for values in (architecture.mean, architecture.std))
        log.info(f"Backbone {name} is {architecture.name} of {architecture.library}, with mean {mean} and std {std}.")
    return network


def architecture_for(name: str, weights: str | None, stored: Any = None) -> Architecture | None:
    """The `stored` architecture, checked, or else the published one. It is looked up only along with `weights`."""
    if stored is not None:
        return Architecture.of(stored, name)
    if weights is not None or is_built_in(name):
        return look_up(name)
    raise InputError(
        f"Backbone '{name}' is not built in, and comes without its architecture. Give weights=\"pretrained\", or "
        "architecture=monai_dtsc.networks.look_up(NAME). If this is a stored model, restore model.json from a copy."
    )


def create_backbone(
    name: str, in_channels: int, size: tuple[int, ...], weights: str | None, architecture: Architecture | None = None
) -> nn.Module:
    """A network from normalised pictures to pooled features. The arguments are those of `Classifier`."""
    architecture = architecture_for(name, weights, architecture)
    if weights not in (None, "pretrained") and Path(weights, "config.json").is_file():
        raise InputError(f"weights: {weights} is an encoder's folder. Give {option('backbone', weights)} in its place.")
    if name == "small" and architecture is None:
        if weights not in (None, "pretrained"):
            raise InputError(f"{weights} does not fit backbone 'small'. Set backbone to the network that it is for.")
        return SmallNet(in_channels)
    try:
        if architecture is not None:
            return _published(name, in_channels, size, weights, architecture)
        if weights == "pretrained":
            return _pretrained(name, in_channels, size)
        build = partial(_build, name, in_channels, size)
        return build(None) if weights is None else build_from_file(build, Path(weights), name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build backbone '{name}' for {in_channels} x {size}: {error}") from error
