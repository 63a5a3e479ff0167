"""Scores with intervals, calibration, novelty, and paired tests."""

from monai_dtsc.metrics.scores import by_patient, mean_auc, score

__all__ = ["by_patient", "mean_auc", "score"]
