"""`method probe`: a linear classifier on cached features. `fit_probe` gives one, to ship or to sit on a committee."""

from monai_dtsc.training.probe.fitting import Probe, fit_probe

__all__ = ["Probe", "fit_probe"]
