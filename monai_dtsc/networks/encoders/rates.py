"""The highest learning rate at which a pretrained encoder keeps what it has learned."""

import math
import re

from monai_dtsc.networks.encoders.architecture import Architecture

CONVNEXT_RATE = 2e-4
TRANSFORMER_RATE = 2e-5

# These match a family: the module of timm that defines a network, or the `model_type` of `transformers`.
_LIKE_RESNET = re.compile(
    r"small|bit|t?resnet(v2)?|resnest|res2net|s[ek]net|byo[ab]net|nfnet|regnet|densenet|efficientnet|mobilenetv3"
    r"|inception_(resnet_)?v\d|xception.*|p?nasnet|hardcorenas|dla|dpn|selecsls|(csp|ghost|hg|hr|rex|vov)net"
)
_LIKE_CONVNEXT = re.compile(r"convnext(v2)?|inception_next|focalnet|mambaout|rdnet|vgg")


def _family(name: str, architecture: Architecture | None) -> str:
    import timm

    if architecture is not None and architecture.library == "transformers":
        return architecture.name
    name = architecture.name if architecture else name
    return timm.models.model_entrypoint(name).__module__.rpartition(".")[2] if timm.is_model(name) else name


def highest_rate(name: str, architecture: Architecture | None) -> float:
    """The limit for a backbone's kind. ResNets and similar networks have none, and an unknown kind gets the lowest."""
    family = name if name == "small" and architecture is None else _family(name, architecture)
    if _LIKE_RESNET.fullmatch(family):
        return math.inf
    return CONVNEXT_RATE if _LIKE_CONVNEXT.fullmatch(family) else TRANSFORMER_RATE
