"""From a file to a tensor, and batched random perturbations."""

from monai_dtsc.transforms.dictionary import ReadCased
from monai_dtsc.transforms.perturb import (
    BatchPerturbation,
    RandBatchAffine,
    RandBatchBiasField,
    RandBatchContrast,
    RandBatchGamma,
    RandBatchNoise,
    SliceWise,
    default_perturbation,
)
from monai_dtsc.transforms.preprocess import Preprocess
from monai_dtsc.transforms.strong import RandBatchCutout, RandBatchSharpness, RandBatchSomeOf, strong_perturbation
from monai_dtsc.transforms.unlabeled import for_unlabeled
from monai_dtsc.transforms.views import make_view

__all__ = [
    "BatchPerturbation",
    "Preprocess",
    "RandBatchAffine",
    "RandBatchBiasField",
    "RandBatchContrast",
    "RandBatchCutout",
    "RandBatchGamma",
    "RandBatchNoise",
    "RandBatchSharpness",
    "RandBatchSomeOf",
    "ReadCased",
    "SliceWise",
    "default_perturbation",
    "for_unlabeled",
    "make_view",
    "strong_perturbation",
]
