"""A run as a bundle that predicts with MONAI alone, for the model zoo, MONAI Deploy and ONNX Runtime."""

from monai_dtsc.apps.export.bundle import export

__all__ = ["export"]
