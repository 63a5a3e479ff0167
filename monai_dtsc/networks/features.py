"""A frozen backbone's features from several depths, and the network that classifies by them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monai_dtsc.networks.classifier import Classifier
from monai_dtsc.networks.encoders.depths import feature_maps
from monai_dtsc.networks.volumes import SlicePooling

SLABS = 8  # a volume's slices are averaged within up to so many parts of its last axis
VERSION = 1  # raise it when `depth_features` changes, so that cached features are computed again


def _statistics(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """Each channel's standard deviation and mean over the positions, depth by depth."""
    return [part for maps in feature_maps(backbone, images) for part in (maps.std(2, correction=0), maps.mean(2))]


def _by_slab(encoder: Classifier, images: Tensor) -> list[Tensor]:
    """The statistics, each as (cases, slabs, channels). A picture is one slab."""
    images = encoder.normalize(images)
    if not isinstance(encoder.backbone, SlicePooling):
        return [part[:, None] for part in _statistics(encoder.backbone, images)]
    depth = int(images.shape[4])
    parts = _statistics(encoder.backbone.network, images.permute(0, 4, 1, 2, 3).flatten(0, 1))
    slabs = min(SLABS, depth)
    membership = torch.arange(slabs)[:, None] == torch.arange(depth) * slabs // depth
    averaging = (membership / membership.sum(dim=1, keepdim=True)).to(images.device)
    return [averaging @ part.reshape(-1, depth, part.shape[1]) for part in parts]


def depth_features(encoder: Classifier, images: Tensor) -> Tensor:
    """The backbone's statistics at all depths, side by side: (cases, width). The encoder's head plays no part.

    A volume keeps those of each slab apart, since where a finding lies says much about it.
    """
    return torch.cat(_by_slab(encoder, images), dim=2).flatten(1)


def fingerprint(encoder: Classifier) -> str:
    """Equal for two encoders only if they give the same features."""
    architecture = {key: value for key, value in encoder.config().items() if key != "out_channels"}
    total = hashlib.sha256(repr((VERSION, SLABS, architecture)).encode())
    for name, tensor in encoder.state_dict().items():
        if not name.startswith("head."):
            total.update(name.encode())
            total.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()[:24]


class LinearProbe(nn.Module):
    """One linear layer on an encoder's standardised `depth_features`.

    It takes a batch of cases. It also takes their features, as (cases, width), so that cached ones can stand in for
    the encoder's pass.

    Args:
        encoder: gives the backbone, and the normalisation of its input. Its own head is not used.
        out_channels: the number of classes.
        input_shape: of one case, with its channels first.
    """

    FEATURE_LAYER = "embedding"  # gets the deepest means, by which cases are compared
    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Classifier, out_channels: int, input_shape: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(encoder, Classifier):
            raise TypeError("the encoder must be a Classifier")
        self.encoder = encoder.eval()
        self._input_shape, device = list(input_shape), encoder.mean.device
        with torch.no_grad():
            parts = _by_slab(encoder, torch.zeros(1, *input_shape, device=device))
        self._slabs, self._deepest = parts[-1].shape[1:]
        width = sum(part.numel() for part in parts)
        self.register_buffer("mean", torch.zeros(width, device=device))
        self.register_buffer("std", torch.ones(width, device=device))
        self.embedding = nn.Identity()
        self.head = nn.Linear(width, out_channels, device=device)

    def forward(self, cases: Tensor) -> Tensor:
        features = cases if cases.ndim == 2 else depth_features(self.encoder, cases)
        features = (features - self.mean) / self.std
        self.embedding(features.unflatten(1, (self._slabs, -1))[..., -self._deepest :].mean(dim=1))
        return self.head(features)

    def config(self) -> dict[str, Any]:
        """The bundle entry that builds this architecture, with nothing to download."""
        return {
            "_target_": "monai_dtsc.networks.LinearProbe",
            "encoder": self.encoder.config(),
            "out_channels": self.head.out_features,
            "input_shape": self._input_shape,
        }
