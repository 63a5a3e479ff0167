"""Choosing a preset, and giving its values to the keys that the user left alone."""

from collections.abc import Mapping
from typing import Any

from monai_dtsc.errors import unknown
from monai_dtsc.model.files import trained_architecture
from monai_dtsc.networks.encoders.rates import highest_rate
from monai_dtsc.templates import package_presets
from monai_dtsc.training.settings import TrainSettings

_DEMONSTRATION = {
    "backbone": "small",
    "image_size": 64,
    "max_steps": 300,
    "learning_rate": 3e-3,
    "labeled_batch": 8,
    "unlabeled_batch": 16,
    "validations": 5,
    "3d": {"image_size": 32},
}


def all_presets(differences: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The package's presets, with a bundle's differences on top."""
    presets = package_presets()
    for name, values in differences.items():
        own = presets.get(name, {})
        presets[name] = {**own, **values, "3d": {**own.get("3d", {}), **values.get("3d", {})}}
    return presets


def _for_dims(preset: Mapping[str, Any], dims: int) -> dict[str, Any]:
    values = {key: value for key, value in preset.items() if key != "3d"}
    return values | preset.get("3d", {}) if dims == 3 else values


def _suited_rate(settings: TrainSettings) -> float:
    """The preset's rate, or a lower one where that would undo the backbone's pretraining."""
    if not settings.limit_rate or not (settings.pretrained or settings.weights):
        return settings.learning_rate
    return min(settings.learning_rate, highest_rate(settings.backbone, settings.architecture))


def with_preset(settings: TrainSettings, dims: int) -> TrainSettings:
    """The settings for cases with `dims` spatial axes.

    The rate and the frozen layers of `quick` were chosen for its own pretrained backbone on pictures. Any other
    network gets `screen` in its place. A rate that neither a key nor the bundle sets is limited by the backbone's kind.
    """
    presets = all_presets(settings.presets)
    name = settings.preset or ("best" if settings.chosen_device().type == "cuda" else "quick")
    if name not in presets:
        raise unknown("preset", name, presets)
    given = {key: getattr(settings, key) for key in settings.model_fields_set}
    is_demonstration = settings.is_demo and not settings.preset
    if settings.weights and "backbone" in presets[name]:
        given = trained_architecture(settings.weights) | given
    if name == "quick":
        if settings.weights:
            given = {"backbone": presets["screen"]["backbone"]} | given
        own_backbone = settings.pretrained and given.get("backbone") in (None, presets[name]["backbone"])
        if dims == 3 or is_demonstration or not own_backbone:
            name = "screen"
    values = _for_dims(presets[name], dims)
    if is_demonstration:
        values |= _for_dims(_DEMONSTRATION, dims)
    if settings.max_epochs or settings.max_steps or settings.max_minutes:
        values |= {"max_epochs": None, "max_steps": None}
    chosen = settings.of({**values, **given, "preset": name})
    bundles_rate = _for_dims(settings.presets.get(name, {}), dims).get("learning_rate")
    if "learning_rate" not in given and bundles_rate != chosen.learning_rate:
        chosen.learning_rate = _suited_rate(chosen)
    return chosen
