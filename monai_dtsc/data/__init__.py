"""Finding cases and labels, splitting by patient, caching and loading."""

from monai_dtsc.data.cohort import Cohort, load_cohort
from monai_dtsc.data.loaders import CaseDataset, OrderedLoader, StepLoader, with_transform
from monai_dtsc.data.settings import DataSettings

__all__ = ["CaseDataset", "Cohort", "DataSettings", "OrderedLoader", "StepLoader", "load_cohort", "with_transform"]
