"""One file a method, each a short composition of handlers and losses."""

from monai_dtsc.methods.dtsc import DTSCHandler
from monai_dtsc.methods.registry import METHODS, create_method
from monai_dtsc.methods.supervised import SupervisedHandler

__all__ = ["METHODS", "DTSCHandler", "SupervisedHandler", "create_method"]
