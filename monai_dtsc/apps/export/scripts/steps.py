"""A model's preprocessing as two MONAI transforms, since MONAI Deploy drops the first and passes an array instead."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from monai.config import KeysCollection
from monai.data import MetaTensor, to_affine_nd
from monai.transforms import MapTransform

from monai_dtsc.errors import InputError
from monai_dtsc.io.cases import TAGS, Files, list_files, tags_of
from monai_dtsc.io.scan import LPS_TO_RAS, Scan, checked, volume
from monai_dtsc.transforms.preprocess import Preprocess, to_unit, upright

_MODALITY_KEYS = ("Modality", "0008|0060", "00080060")  # as MONAI Deploy, ITK and pydicom name that DICOM tag


def cases_at(place: Path, spatial_dims: int | None, decoder: int) -> pd.DataFrame:
    """The case in a file, or the cases under a folder."""
    if not place.exists():
        raise InputError(f"{place} does not exist. Give an image, or the folder that holds your images.")
    root, paths = (place, list_files(place)) if place.is_dir() else (place.parent, [place.name])
    files = Files(root, paths, spatial_dims, decoder)
    headers = {path: tags_of(root, TAGS, decoder, path) for path in files.with_headers}
    return files.cases(headers, keeps=lambda path, tags: True)


class LoadImageScand(MapTransform):
    """Reads a case at its own size, from the path of a file or of a DICOM series' folder. An array is left as it is."""

    def __init__(self, keys: KeysCollection, preprocess: Preprocess) -> None:
        super().__init__(keys)
        self.preprocess = preprocess

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        changed = dict(data)
        for key in self.key_iterator(changed):
            if isinstance(changed[key], str | Path):
                cases = cases_at(Path(changed[key]), None, self.preprocess.decoder)
                if len(cases) != 1:
                    raise InputError(f"{changed[key]} holds {len(cases)} cases. Give one file, or one series' folder.")
                changed[key] = cases["sources"][0]
            if isinstance(changed[key], tuple):
                changed[key] = self.preprocess.load(changed[key])
        return changed


class PrepareScand(MapTransform):
    """Brings a case to the network's size, with intensities from 0 to 1.

    The case comes from `LoadImageScand`, or is a `MetaTensor` whose three axes follow its affine, with any channels in
    a fourth. Under "KEY_is_foreign" it notes whether a grey model was given a colour picture.
    """

    def __init__(self, keys: KeysCollection, preprocess: Preprocess) -> None:
        super().__init__(keys)
        self.preprocess = preprocess

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        changed = dict(data)
        for key in self.key_iterator(data):
            scan = data[key] if isinstance(data[key], Scan) else self._scan_of(data[key])
            changed[key] = MetaTensor(to_unit(self.preprocess.compact(scan)))
            changed[f"{key}_is_foreign"] = self.preprocess.is_foreign(scan)
        return changed

    def _scan_of(self, image: Any) -> Scan:
        meta, is_picture = getattr(image, "meta", {}), len(self.preprocess.size) == 2
        if "original_affine" not in meta:
            raise InputError(
                "An array without original_affine in its metadata has no known orientation. Give the file's path, or "
                "a MetaTensor that has it."
            )
        if is_picture and any(key in meta for key in _MODALITY_KEYS):
            raise InputError(
                "This DICOM picture arrives without the window in its file, which the model was trained with. Give "
                "the bundle's preprocessing the file's path instead."
            )
        values, affine = image.cpu().numpy(), to_affine_nd(3, np.asarray(image.affine))
        if str(meta.get("space")) == "LPS":
            affine = LPS_TO_RAS @ affine
        color = is_picture and values.ndim == 4 and values.shape[3] in (3, 4) and self.preprocess.channel is None
        scan = volume(np.atleast_3d(values), affine, self.preprocess.channel, color)
        if np.array_equal(affine, np.eye(4)):
            scan.plane = None  # the picture states no orientation
        return upright(checked(scan), self.preprocess.decoder)
