"""A run, from its keys to its finished folder. `job.py` tells its story from top to bottom."""

from monai_dtsc.training.job import TrainingJob

__all__ = ["TrainingJob"]
