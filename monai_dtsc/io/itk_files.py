"""The files that ITK reads. It is imported only when one is met, since that takes seconds."""

from typing import Any

import numpy as np

from monai_dtsc.io.scan import LPS_TO_RAS, Channel, Scan, check_voxels, volume


def _pixels(file: str, format_reader: Any, kind: Any) -> np.ndarray:
    import itk

    reader = itk.ImageFileReader[kind].New(FileName=file, ImageIO=format_reader)
    reader.Update()
    return itk.array_from_image(reader.GetOutput())


def read_slice_with_itk(file: str) -> np.ndarray:
    """A slice of a DICOM series as decoder 1 reads it: rescaled, and with MONOCHROME1 inverted."""
    import itk

    return _pixels(file, itk.GDCMImageIO.New(), itk.Image[itk.F, 3])[0]


def read_itk(file: str, channel: Channel) -> Scan:
    """An NRRD or MetaImage file."""
    import itk

    header = itk.NrrdImageIO.New() if file.lower().endswith((".nrrd", ".nhdr")) else itk.MetaImageIO.New()
    header.SetFileName(file)
    header.ReadImageInformation()
    axes, components = range(header.GetNumberOfDimensions()), header.GetNumberOfComponents()
    check_voxels([*map(header.GetDimensions, axes), components])
    kind = (itk.Image if components == 1 else itk.VectorImage)[itk.F, len(axes)]
    values = _pixels(file, header, kind)
    values = values.reshape(*values.shape[: len(axes)], components).transpose(*reversed(axes), len(axes))
    pixel, component = (
        header.GetPixelTypeAsString(header.GetPixelType()),
        header.GetComponentTypeAsString(header.GetComponentType()),
    )
    color = components in (3, 4) and ("rgb" in pixel or component == "unsigned_char")
    affine = np.eye(4)
    for axis in axes[:3]:
        direction = np.array(header.GetDirection(axis))[:3]
        affine[: len(direction), axis] = direction * header.GetSpacing(axis)
        affine[axis, 3] = header.GetOrigin(axis)
    scan = volume(values[:, :, None] if len(axes) == 2 else values, LPS_TO_RAS @ affine, channel, color)
    if component.startswith("unsigned"):
        scan.ct = False  # Hounsfield units need a sign
    return scan
