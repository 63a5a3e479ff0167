"""The vision models of `transformers`. Only that library's own classes are built, never code from a repository."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monai_dtsc.errors import InputError
from monai_dtsc.networks.encoders.architecture import IMAGENET, Architecture
from monai_dtsc.networks.encoders.repository import Repository
from monai_dtsc.networks.weights import State, build_from_file, misfit

log = logging.getLogger(__name__)
_HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}


class Family(NamedTuple):
    """How one `model_type` is used.

    Attributes:
        model: the class of the bare encoder.
        pooling: its own "pooler", the "class" token, or the "mean" of the tokens.
        final_norm: the layer that follows the last block of a plain ViT. Networks that work in stages have None.
        normalization: the usual one, for a repository that states none.
    """

    model: str
    pooling: Literal["pooler", "class", "mean"] = "pooler"
    final_norm: str | None = None
    normalization: dict[str, Any] = IMAGENET


# No field of these configurations names another model or a file. Check that before adding a row.
FAMILIES = {
    "beit": Family("BeitModel", "pooler", "layernorm", _HALVES),
    "bit": Family("BitModel", normalization=_HALVES),
    "clip_vision_model": Family("CLIPVisionModel", "pooler", "post_layernorm", _CLIP),
    "convnext": Family("ConvNextModel"),
    "convnextv2": Family("ConvNextV2Model"),
    "deit": Family("DeiTModel", "class", "layernorm"),
    "dinov2": Family("Dinov2Model", "class", "layernorm"),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", "class", "layernorm"),
    "dinov3_vit": Family("DINOv3ViTModel", "class", "norm"),
    "ijepa": Family("IJepaModel", "mean", "layernorm", _HALVES),
    "regnet": Family("RegNetModel"),
    "resnet": Family("ResNetModel"),
    "siglip_vision_model": Family("SiglipVisionModel", "pooler", "post_layernorm", _HALVES),
    "swin": Family("SwinModel"),
    "swinv2": Family("Swinv2Model"),
    "vit": Family("ViTModel", "class", "layernorm", _HALVES),
    "vit_mae": Family("ViTModel", "class", "layernorm"),  # its own class would hide and shuffle the patches
    "vit_msn": Family("ViTMSNModel", "class", "layernorm"),
}
_WITH_TEXT = ("clip", "siglip")  # of which the vision half is taken


def _model_class(model_type: str) -> Any:
    import transformers

    if model_type not in FAMILIES:
        raise InputError(
            f"backbone: '{model_type}' is not a model type that can be used, and code that comes with a model is "
            f"never run. Choose a model of timm, or one of these types: {', '.join([*FAMILIES, *_WITH_TEXT])}."
        )
    return getattr(transformers, FAMILIES[model_type].model)


def _architectural(model_class: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Every field that this architecture declares. Those common to all models may name code, and are left out."""
    from transformers import PreTrainedConfig

    defaults, common = model_class.config_class().to_dict(), PreTrainedConfig().to_dict()
    derived = ("stage_names", "out_features", "out_indices")  # of a backbone for detection
    own = [key for key in defaults if key not in common and key not in derived and not key.startswith("_")]
    return {key: config.get(key, defaults[key]) for key in own}


def _normalization(repository: Repository, usual: dict[str, Any]) -> dict[str, Any]:
    from transformers import ImageProcessingMixin

    try:
        processor = ImageProcessingMixin.get_image_processor_dict(repository.place, revision=repository.revision)[0]
    except OSError:
        if repository.is_folder and Path(repository.place, "preprocessor_config.json").exists():
            raise
        return usual
    if not processor.get("do_normalize", True):
        return {"mean": [0], "std": [1]}
    return {key: np.atleast_1d(processor.get(f"image_{key}") or usual[key]).tolist() for key in usual}


def describe(repository: Repository, config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Architecture`, from the config.json and preprocessor_config.json that `transformers` writes."""
    name = config["model_type"]
    if name in _WITH_TEXT:
        name, config = f"{name}_vision_model", config.get("vision_config") or {}
    arguments = _architectural(_model_class(name), config)
    channels = arguments.pop("num_channels")
    normalization = _normalization(repository, FAMILIES[name].normalization)
    return {"library": "transformers", "name": name, "arguments": arguments, "channels": channels, **normalization}


@contextmanager
def _quiet() -> Iterator[None]:
    """`transformers` would draw a progress bar, and list the layers of the classifier that we leave out."""
    from transformers.utils import logging as theirs

    level, had_bar = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        theirs.set_verbosity(level)
        if had_bar:
            theirs.enable_progress_bar()


def with_first_layer_adapted(state: State, network: nn.Module) -> State:
    """A state dict whose first convolution takes as many channels as the network's does."""
    from timm.models import adapt_input_conv

    name, first = next((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
    weight = state.get(f"{name}.weight")
    if weight is None or weight.shape == first.weight.shape:
        return state
    return state | {f"{name}.weight": adapt_input_conv(first.in_channels, weight, base_chans=weight.shape[1])}


class _Builder:
    """Builds the bare model of an architecture, for input with `in_channels`."""

    def __init__(self, architecture: Architecture, in_channels: int) -> None:
        self.architecture, self.in_channels = architecture, in_channels
        self.model_class = _model_class(architecture.name)
        has_pooler = "add_pooling_layer" in inspect.signature(self.model_class.__init__).parameters
        self.options = {"add_pooling_layer": FAMILIES[architecture.name].pooling == "pooler"} if has_pooler else {}

    def config(self, channels: int) -> Any:
        fields = _architectural(self.model_class, self.architecture.arguments)
        return self.model_class.config_class(**fields | {"num_channels": channels})

    def read(self, place: str | None, channels: int, **source: Any) -> State:
        """The tensors of a repository or of a `state_dict`, under the names that `transformers` now gives them."""
        with _quiet():
            model, report = self.model_class.from_pretrained(
                place,
                config=self.config(channels),
                dtype=torch.float32,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self.options,
                **source,
            )
        unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        state = {name: tensor for name, tensor in model.state_dict().items() if name not in unfilled}
        prefix = f"{model.base_model_prefix}."
        return state | {name.removeprefix(prefix): torch.empty(0) for name in report["unexpected_keys"]}

    def __call__(self, state: State | None) -> nn.Module:
        model = self.model_class(self.config(self.in_channels), **self.options)
        if state is not None:
            state = self.read(None, self.architecture.channels, state_dict=state)
            model.load_state_dict(with_first_layer_adapted(state, model), strict=False)
        return model

    def from_repository(self, repository: Repository) -> nn.Module:
        model = self(None)
        try:
            state = self.read(repository.place, self.architecture.channels, revision=repository.revision)
        except Exception as error:
            raise repository.cannot_load(error) from error
        if problem := misfit(model, *model.load_state_dict(with_first_layer_adapted(state, model), strict=False)):
            raise InputError(
                f"The weights of {repository.place} do not fit its config.json ({problem}). Choose another backbone."
            )
        return model


class TransformersEncoder(nn.Module):
    """A model of `transformers`, from normalised pictures of any size to pooled features."""

    def __init__(self, model: Any, builder: _Builder, size: tuple[int, ...]) -> None:
        super().__init__()
        architecture = builder.architecture
        self.model, self.builder, self.family = model, builder, FAMILIES[architecture.name]
        self.pretrained_cfg = {"mean": architecture.mean, "std": architecture.std}  # where timm's networks have them
        self.num_features = getattr(model.config, "hidden_size", None) or model.config.hidden_sizes[-1]
        accepted = inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
        if architecture.name == "swin" and min(size) < model.config.image_size:
            self.options["always_partition"] = True  # or it fails on a map that is smaller than its window
        for name, parameter in model.named_parameters():
            if name.endswith("mask_token"):  # it gets no gradient, and several ranks would wait for one
                parameter.requires_grad_(False)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any) -> None:
        """`transformers` renames layers now and then, so it translates what was stored under an earlier release."""
        inner = f"{prefix}model."
        stored = {key.removeprefix(inner): tensor for key, tensor in state_dict.items() if key.startswith(inner)}
        if stored and stored.keys() != self.model.state_dict().keys():
            for key in stored:
                del state_dict[inner + key]
            renamed = self.builder.read(None, self.builder.in_channels, state_dict=stored)
            state_dict.update({inner + key: tensor for key, tensor in renamed.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self.options)
        if self.family.pooling == "pooler":
            return output.pooler_output.flatten(1)
        tokens = output.last_hidden_state
        return tokens[:, 0] if self.family.pooling == "class" else tokens.mean(dim=1)

    def maps(self, images: Tensor) -> list[Tensor]:
        states = self.model(images, output_hidden_states=True, **self.options).hidden_states
        if self.family.final_norm:
            norm, patch = self.model.get_submodule(self.family.final_norm), self.model.config.patch_size
            patches = (int(images.shape[2]) // patch) * (int(images.shape[3]) // patch)
            states = [norm(tokens[:, -patches:]) for tokens in states[1:]]
        return [state.transpose(1, 2) if state.ndim == 3 else state for state in states]

    def group_matcher(self, coarse: bool = True) -> dict[str, str]:
        return {"stem": r"model\.(?:embed|pre_layrnorm)", "stages": r".*?\.(?:stages|layers?)\.(\d+)"}


def create(
    architecture: Architecture, in_channels: int, size: tuple[int, ...], weights: Repository | Path | None
) -> nn.Module:
    build = _Builder(architecture, in_channels)
    if isinstance(weights, Repository):
        model = build.from_repository(weights)
    else:
        model = build(None) if weights is None else build_from_file(build, weights, architecture.name)
    return TransformersEncoder(model, build, size)
