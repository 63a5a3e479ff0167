"""The network that the bundles train."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from monai_dtsc.networks.backbones import architecture_for, create_backbone
from monai_dtsc.networks.encoders.architecture import IMAGENET, Architecture
from monai_dtsc.networks.patches import seen_size, shrink_into
from monai_dtsc.networks.volumes import SlicePooling, inflate


class Classifier(nn.Module):
    """A backbone and a linear head, from intensities in 0..1 to logits.

    If the backbone's patches do not divide `spatial_size`, the input is shrunk to the part that they cover.

    Args:
        backbone: a timm model's name, "cvt13", "small", a repository on Hugging Face, or a folder with its files.
        in_channels: of the input. Pretrained first layers are adapted to it.
        out_channels: the number of classes.
        spatial_size: two or three lengths.
        volumes: how the 2D backbone takes three axes: "inflate" its kernels, or pool over "slices".
        weights: of the 2D backbone: None (random), "pretrained" (those that `backbone` names), or a file of them.
            With None, nothing is downloaded and no file is read, whatever the other arguments are.
        architecture: of a backbone from a repository or a folder, as `look_up` gives it or `config` stores it. It can
            be left out where there are `weights`.

    Example:
        network = Classifier("facebook/dinov2-small", 1, 2, (224, 224), weights="pretrained")
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: str,
        in_channels: int,
        out_channels: int,
        spatial_size: Sequence[int],
        volumes: Literal["inflate", "slices"] = "slices",
        weights: str | None = None,
        architecture: Architecture | dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        architecture = architecture_for(backbone, weights, architecture)
        self._arguments: dict[str, Any] = {
            "backbone": backbone,
            "in_channels": in_channels,
            "spatial_size": list(spatial_size),
            "volumes": volumes,
        }
        if architecture is not None:
            self._arguments["backbone"] = architecture.repository or architecture.name  # never a folder's path
            self._arguments["architecture"] = architecture.model_dump(mode="json")
        network: Any = create_backbone(backbone, in_channels, tuple(spatial_size[:2]), weights, architecture)
        for name in ("mean", "std"):
            values = torch.tensor(getattr(network, "pretrained_cfg", IMAGENET)[name], dtype=torch.float32)
            values = values if in_channels == len(values) else values.mean().repeat(in_channels)
            self.register_buffer(name, values.view(-1, *[1] * len(spatial_size)))
        width = getattr(network, "head_hidden_size", None) or network.num_features
        if len(spatial_size) == 3:
            network = inflate(network) if volumes == "inflate" else SlicePooling(network)
        self.backbone = network
        self.head = nn.Linear(width, out_channels)
        self._size, self._seen = list(spatial_size), seen_size(network, spatial_size)
        self._shrink(True)

    def _shrink(self, wanted: bool) -> None:
        """The weights record whether they were trained on shrunk input. Those of 0.3.0 were not, and say nothing."""
        self._shrinks = wanted and self._seen != self._size
        self.register_buffer("shrinks", self.mean.new_ones((), dtype=torch.bool) if self._shrinks else None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._shrink(prefix + "shrinks" in state_dict)
        if not self._shrinks:
            state_dict.pop(prefix + "shrinks", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def see_whole_input(self) -> None:
        """Call this after loading weights to fine-tune, which may have been trained at another size."""
        self._shrink(True)

    def normalize(self, images: Tensor) -> Tensor:
        """The backbone's input."""
        images = (images - self.mean) / self.std
        return shrink_into(images, self._seen, self._size) if self._shrinks else images

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(self.normalize(images)))

    def freeze(self, part: float | str) -> None:
        """Stop training the start of the backbone.

        Args:
            part: a share of its parameter tensors, or words such as "2 stages" or "6 blocks", which include the stem.
        """
        if isinstance(part, str):
            groups = self._stem_and_stages()[: 1 + int(part.split()[0])]
            frozen = [parameter for group in groups for parameter in group]
        else:
            parameters = list(self.backbone.parameters())
            frozen = parameters[: int(part * len(parameters))]
        for parameter in frozen:
            parameter.requires_grad_(False)

    def _stem_and_stages(self) -> list[list[nn.Parameter]]:
        """The backbone's parameters, as timm's `group_matcher` groups them. Each block of a plain ViT is a stage."""
        from timm.models import group_parameters

        network: Any = self.backbone.network if isinstance(self.backbone, SlicePooling) else self.backbone
        return list(group_parameters(network, network.group_matcher(coarse=True), return_values=True).values())

    @torch.no_grad()
    def start_at_prevalence(self, marks: np.ndarray) -> None:
        """Start each finding at its share among `marks`, or the first steps spend the features on saying "absent"."""
        present, absent = (torch.as_tensor(marks == value).sum(dim=0) + 1 for value in (1, 0))
        self.head.bias.copy_((present / absent).log())

    def config(self) -> dict[str, Any]:
        """The bundle entry that builds this architecture, with nothing to download."""
        return {"_target_": "monai_dtsc.networks.Classifier", **self._arguments, "out_channels": self.head.out_features}
