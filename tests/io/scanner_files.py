"""Small files such as scanners write. Each function returns the path or paths that it wrote."""

import nibabel
import numpy as np
import pydicom
from pydicom import uid

from tests.making import dicom

RAMP = (np.arange(12 * 16).reshape(12, 16) * 20 + 100).astype("u2")  # 100 to 3920, and no two corners alike
AXIAL = [1, 0, 0, 0, 1, 0]


def item(**tags):
    made = pydicom.Dataset()
    made.update(tags)
    return made


def padded_xray(path, padding=65535, declared=(("PixelPaddingValue", "US", 65535),), **tags):
    return add(dicom(path, np.pad(RAMP, 2, constant_values=padding), **tags), *declared)


def add(path, *elements):
    """Add elements, given as (tag, VR, value), to a saved file."""
    file = pydicom.dcmread(path)
    for element in elements:
        file.add_new(*element)
    file.save_as(path)
    return path


def enhanced(path, pixels, heights, own=None, **tags):
    """An enhanced CT file, whose frames lie at `heights` and have the further groups in `own`."""
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[1, 1])],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    frames = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])], **(own[number] if own else {}))
        for number, height in enumerate(heights)
    ]
    usual = {"Modality": "CT", "SOPClassUID": uid.EnhancedCTImageStorage, "SeriesInstanceUID": "1.2.3"}
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    return dicom(path, pixels, **usual | groups | tags)


def long_lut(path, packed=False):
    """A 4,096-entry, 8-bit VOI LUT that divides by 16."""
    table, lut = np.arange(4096) // 16, item()
    lut.add_new("LUTDescriptor", "US", [4096, 0, 8])
    lut.add_new("LUTData", "OW", table.astype("u1" if packed else "<u2").tobytes())
    return dicom(path, RAMP, VOILUTSequence=[lut])


def two_volumes(folder, tags_of, decorate=lambda path, volume: path):
    """Volumes of 100s and 200s, whose InstanceNumbers swap at every other position."""
    paths = []
    for height in range(4):
        for volume in (0, 1):
            number = 2 * height + (volume + height) % 2
            tags = {"Modality": "MR", "ImagePositionPatient": [0, 0, height], "InstanceNumber": number}
            pixels = RAMP // 1000 + 100 * (volume + 1)
            paths.append(decorate(dicom(folder / f"{number}.dcm", pixels, **tags, **tags_of(volume)), volume))
    return paths


def clip(path, frames, **tags):
    """A still disc, 20 pixels wide."""
    disc = (np.hypot(*np.mgrid[-15.5:16, -15.5:16]) < 10).astype("u1") * 200
    return dicom(path, np.repeat(disc[None], frames, axis=0), **{"Modality": "US"} | tags)


def nifti(path, values, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.array(affine, float)), path)
    return path


def padded_series(folder):
    pixels = np.pad(RAMP, 2, constant_values=9000)
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    paths = [dicom(folder / f"{z}.dcm", pixels, ImagePositionPatient=[0, 0, z], **tags) for z in range(3)]
    return [add(path, ("PixelPaddingValue", "US", 9000)) for path in paths]


_PICTURE = {"size": (12, 16), "window": (0, 4096)}
_UPSIDE_DOWN = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, -1, 0]}
CHANGED_SINCE_DECODER_1 = {  # how to write each case into a folder, and the arguments of its Preprocess
    "padded X-ray": (lambda folder: padded_xray(folder / "a.dcm", photometric="MONOCHROME1"), {"size": (16, 20)}),
    "padded series": (padded_series, {"size": (20, 16, 3), "window": (-1000, 1000)}),
    "long LUT": (lambda folder: long_lut(folder / "a.dcm"), _PICTURE),
    "intercept alone": (lambda folder: dicom(folder / "a.dcm", RAMP, RescaleIntercept=-24), _PICTURE),
    "DICOM slice": (lambda folder: dicom(folder / "a.dcm", RAMP, **_UPSIDE_DOWN), _PICTURE),
    "NIfTI slice": (lambda folder: nifti(folder / "a.nii", RAMP.T[:, :, None], np.diag([1, -1, 1, 1])), _PICTURE),
    "two echoes": (
        lambda folder: two_volumes(folder, lambda volume: {"EchoNumbers": volume}),
        {"size": (16, 12, 4), "window": (0, 256), "channel": 0},
    ),
    "cine": (lambda folder: clip(folder / "a.dcm", 8), {"size": (32, 32, 16), "field_of_view": (32, 32, 16)}),
}
