"""2D feature extractors by name, and their pretrained weights."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from monai_dtsc.errors import InputError, unknown
from monai_dtsc.networks.weights import State, build_from_file

CVT_REPOSITORY = "microsoft/cvt-13"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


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

    def load(self, state: State) -> None:
        """Load what fits of a state dict, with the first layer adapted to the input's channels."""
        from timm.models import adapt_input_conv

        first, weight = next(iter(self.named_parameters()))
        if first in state and state[first].shape != weight.shape:
            state = state | {first: adapt_input_conv(weight.shape[1], state[first])}
        self.load_state_dict(state, strict=False)


def _build(
    name: str, in_channels: int, size: tuple[int, ...], state: State | None, download: bool = False
) -> nn.Module:
    """The backbone with the weights in `state`, or with timm's own if `download`, or else with random ones."""
    if name == "cvt13":
        network = CvT13(in_channels)
        if state is not None:
            network.load(state)
        return network
    import timm

    options: dict[str, Any] = {"in_chans": in_channels, "num_classes": 0}
    if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    if state is not None:
        if not state:  # timm would download its own
            raise ValueError("it holds no tensors")
        options["pretrained_cfg_overlay"] = {"state_dict": state, "custom_load": False}
    return timm.create_model(name, pretrained=download or state is not None, **options)


def _pretrained(name: str, in_channels: int, size: tuple[int, ...]) -> nn.Module:
    import timm
    from huggingface_hub import hf_hub_download

    try:
        if name != "cvt13":
            return _build(name, in_channels, size, None, download=True)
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


def create_backbone(name: str, in_channels: int, size: tuple[int, ...], weights: str | None) -> nn.Module:
    """A network from pictures to pooled features. `weights` is None (random), "pretrained", or a file."""
    if name == "small":
        if weights not in (None, "pretrained"):
            raise InputError(f"{weights} does not fit backbone 'small'. Set backbone to the network that it is for.")
        return SmallNet(in_channels)
    import timm

    if name != "cvt13" and not timm.is_model(name):
        raise unknown("backbone", name, [*timm.list_models(), "cvt13", "small"])
    if weights == "pretrained":
        return _pretrained(name, in_channels, size)
    build = partial(_build, name, in_channels, size)
    try:
        return build(None) if weights is None else build_from_file(build, Path(weights), name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build backbone '{name}' for {in_channels} x {size}: {error}") from error
