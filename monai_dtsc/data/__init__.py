"""Finding cases and labels, splitting by patient, caching and loading."""

from monai_dtsc.data.cohort import Cohort, load_cohort
from monai_dtsc.data.loaders import CaseDataset, StepLoader
from monai_dtsc.data.settings import DataSettings

__all__ = ["CaseDataset", "Cohort", "DataSettings", "StepLoader", "load_cohort"]
