"""Backbones by name, projection heads, and the feature tap."""

from monai_dtsc.networks.classifier import Classifier
from monai_dtsc.networks.heads import mlp
from monai_dtsc.networks.inferer import AutocastInferer, has_bf16, to_channels_last
from monai_dtsc.networks.tap import FeatureTap, Output, clean_copy, logits_of, unwrap

__all__ = [
    "AutocastInferer",
    "Classifier",
    "FeatureTap",
    "Output",
    "clean_copy",
    "has_bf16",
    "logits_of",
    "mlp",
    "to_channels_last",
    "unwrap",
]
