"""Several networks as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monai_dtsc.networks.tap import logits_of


class Ensemble(nn.Module):
    """The mean of its members' logits. The last member leads: it gives the features, and is the one fine-tuned."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([logits_of(member(images)) for member in self.members]).mean(dim=0)
