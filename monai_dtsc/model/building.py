"""Building a network or a transform from model.json, which is data and may come from a stranger."""

import inspect
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import monai.networks.nets
import monai.transforms
from monai.bundle import ConfigComponent
from monai.transforms import Compose, MapTransform
from torch import nn

from monai_dtsc.errors import InputError
from monai_dtsc.model.files import ENSEMBLE, LINEAR_PROBE
from monai_dtsc.networks import Classifier, Ensemble, LinearProbe

Trust = bool | Collection[str]  # everything, nothing, or these targets
_OURS = {"monai_dtsc.networks.Classifier": Classifier, ENSEMBLE: Ensemble, LINEAR_PROBE: LinearProbe}
# None of these runs, reads or downloads anything that an argument names, once `pretrained` is off.
_MONAI_NETWORKS = re.compile(r"monai\.networks\.nets\.(classifier|densenet|efficientnet|regressor|resnet|senet|vit)")
_MONAI_TRANSFORMS = re.compile(r"monai\.transforms\.(croppad|intensity|spatial)\.dictionary")
_HARMLESS_TRANSFORMS = {"CastToTyped", "EnsureTyped", "Identityd", "RepeatChanneld", "ToTensord"}


def _known(target: str) -> Any:
    """The class that `target` names, if it is safe to build. Nothing is imported to find out."""
    prefix, _, name = target.rpartition(".")
    network, transform = (getattr(module, name, None) for module in (monai.networks.nets, monai.transforms))
    if target in _OURS:
        return _OURS[target]
    if prefix and not prefix.startswith(("monai.networks.nets", "monai.transforms")):
        return None
    is_network = (inspect.isclass(network) and issubclass(network, nn.Module)) or re.fullmatch(r"resnet\d+", name)
    if is_network and _MONAI_NETWORKS.fullmatch(getattr(network, "__module__", "")):
        return network
    if inspect.isclass(transform) and issubclass(transform, MapTransform):
        return transform if name in _HARMLESS_TRANSFORMS or _MONAI_TRANSFORMS.fullmatch(transform.__module__) else None
    return Compose if transform is Compose else None


def targets_in(entry: Any) -> Iterator[str]:
    """Everything that a config entry would call."""
    if isinstance(entry, dict):
        if "_target_" in entry:
            yield str(entry["_target_"])
        entry = list(entry.values())
    for inner in entry if isinstance(entry, list) else ():
        yield from targets_in(inner)


def build(entry: Any, trust: Trust, path: Path) -> Any:
    """What a config entry describes. No expression in it is evaluated, and no pretrained weights are fetched."""

    def refuse(what: str) -> InputError:
        return InputError(
            f"{path} would run {what}, which is not one of the networks and transforms that are known to be safe. "
            "If you trust where this model came from, add --trust_code true (in Python, trust_code=True)."
        )

    if isinstance(entry, str) and entry.startswith(("$", "@", "%")) and trust is not True:
        raise refuse(repr(entry))  # it would become code in an exported config
    if isinstance(entry, list):
        return [build(inner, trust, path) for inner in entry]
    if not isinstance(entry, dict):
        return entry
    target = entry.get("_target_")
    kind = None if target is None or "_mode_" in entry else _known(str(target))
    if target is not None and kind is None and not (trust if isinstance(trust, bool) else target in trust):
        raise refuse(str(target))
    arguments = {key: build(value, trust, path) for key, value in entry.items()}
    if kind is None:
        return arguments if target is None else ConfigComponent(arguments).instantiate()
    arguments = {key: value for key, value in arguments.items() if not key.startswith("_")}
    if kind is Classifier:
        arguments["weights"] = None
    elif "pretrained" in arguments or "pretrained" in inspect.signature(kind).parameters:
        arguments["pretrained"] = False
    try:
        return kind(**arguments)
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path}: cannot build {target} ({str(error)[:200]}). Restore the file from a copy."
        ) from error
