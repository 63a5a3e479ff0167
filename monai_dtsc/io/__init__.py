"""From a file to an array: DICOM, NIfTI, pictures and more."""
