"""What an exported bundle's inference.json calls. The bundle holds a copy of it, and of every module that it imports.

Nothing here may import, however indirectly, a package that is not one of MONAI's own dependencies.
"""

from monai_dtsc.apps.export.scripts.job import start_job
from monai_dtsc.apps.export.scripts.steps import LoadImageScand, PrepareScand
from monai_dtsc.tasks.multi_class import MultiClass
from monai_dtsc.tasks.multi_label import MultiLabel
from monai_dtsc.tasks.postprocessing import Probabilitiesd
from monai_dtsc.transforms.preprocess import Preprocess

__all__ = ["LoadImageScand", "MultiClass", "MultiLabel", "PrepareScand", "Preprocess", "Probabilitiesd", "start_job"]
