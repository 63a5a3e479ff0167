"""`monai-dtsc compare`: many runs on the same splits, and whether the unlabelled data helped."""

from monai_dtsc.apps.study.runner import compare

__all__ = ["compare"]
