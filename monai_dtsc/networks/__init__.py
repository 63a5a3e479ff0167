"""Backbones by name, projection heads, and the feature tap."""

from monai_dtsc.networks.backbones import look_up
from monai_dtsc.networks.calibrated import calibrated, uncalibrated
from monai_dtsc.networks.classifier import Classifier
from monai_dtsc.networks.copies import clean_copy, frozen_statistics, sibling
from monai_dtsc.networks.encoders.depths import feature_maps
from monai_dtsc.networks.ensemble import Ensemble
from monai_dtsc.networks.features import LinearProbe
from monai_dtsc.networks.heads import mlp
from monai_dtsc.networks.inferer import AutocastInferer, bf16_is_sound, has_bf16, to_channels_last
from monai_dtsc.networks.tap import FeatureTap, Output, logits_of, unwrap
from monai_dtsc.networks.volumes import SlicePooling, collate_scans

__all__ = [
    "AutocastInferer",
    "Classifier",
    "Ensemble",
    "FeatureTap",
    "LinearProbe",
    "Output",
    "SlicePooling",
    "bf16_is_sound",
    "calibrated",
    "clean_copy",
    "collate_scans",
    "feature_maps",
    "frozen_statistics",
    "has_bf16",
    "logits_of",
    "look_up",
    "mlp",
    "sibling",
    "to_channels_last",
    "uncalibrated",
    "unwrap",
]
