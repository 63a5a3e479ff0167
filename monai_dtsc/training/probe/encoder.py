"""The frozen encoder that a bundle's config describes."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.data import Cohort
from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.errors import InputError, own_errors
from monai_dtsc.networks import Classifier, unwrap
from monai_dtsc.training.pipeline import refusing_unfit_input
from monai_dtsc.training.presets import with_preset
from monai_dtsc.training.process import training_on
from monai_dtsc.training.settings import TrainSettings
from monai_dtsc.training.stage import Stage


def stage_features(config: BundleConfig) -> CachedFeatures:
    """The features that the config's network gives with its starting weights, after validation's preprocessing."""
    encoder = unwrap(config.get("network"))
    if not isinstance(encoder, Classifier):
        raise InputError("Frozen features cannot be read from a network_def of your own. Choose a backbone instead.")
    features = CachedFeatures(config.get("stage").cohort, encoder, config.get("validate#preprocessing"))
    example = features.dataset(features.cohort.cases)[[0]]["image"]
    with refusing_unfit_input(example.shape[1:]):
        features.encode(example)
    return features


def features_without_run(config: BundleConfig, settings: TrainSettings, cohort: Cohort) -> CachedFeatures:
    """The features that `method probe` would use with the same keys, so that both are served by one cache."""
    settings, device = with_preset(settings, len(cohort.preprocess.size)), settings.chosen_device()
    cohort = replace(cohort, classes=cohort.classes or [""])  # the network is built with a head, which is not used
    job = SimpleNamespace(settings=settings, preprocess=cohort.preprocess, classes=cohort.classes, task=cohort.task)
    with own_errors(), training_on(device):
        return stage_features(config.with_entries(job=job, stage=Stage(settings, cohort, device, Path())))
