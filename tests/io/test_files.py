import tracemalloc
import zipfile

import nibabel
import numpy as np
import pytest

from monai_dtsc.io.npz import read_row
from monai_dtsc.io.scan import Source
from monai_dtsc.transforms.preprocess import load_case
from tests.io.scanner_files import RAMP, nifti
from tests.making import cohort, dicom, labels_of, refused

# The directions across and down a slice as radiologists view it, and out of it, in DICOM's axes.
VIEWS = {
    "axial": ([1, 0, 0], [0, 1, 0], [0, 0, 1]),
    "coronal": ([1, 0, 0], [0, 0, -1], [0, 1, 0]),
    "sagittal": ([0, 1, 0], [0, 0, -1], [-1, 0, 0]),
}


def read(path):
    return load_case([Source((str(path),))]).values[0]


def stored_forms(view):
    """RAMP in each of the eight ways to store it, with the directions across and down."""
    across, down, _ = np.array(VIEWS[view])
    for rows in (1, -1):
        for columns in (1, -1):
            pixels = RAMP[::rows, ::columns]
            yield pixels.copy(), across * columns, down * rows
            yield pixels.T.copy(), down * rows, across * columns


@pytest.mark.parametrize("view", VIEWS)
def test_a_slice_is_turned_as_radiologists_view_it_in_every_format(view, tmp_path):
    for pixels, across, down in stored_forms(view):
        axes = np.array([across, down, VIEWS[view][2]])
        affine = np.eye(4)
        affine[:3, :3] = np.diag([-1, -1, 1]) @ axes.T
        tags = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": axes[:2].ravel().tolist()}
        rows, columns = pixels.shape
        meta = f"NDims = 3\nDimSize = {columns} {rows} 1\nTransformMatrix = {' '.join(map(str, axes.ravel()))}\n"
        meta += "ElementType = MET_USHORT\nElementDataFile = LOCAL\n"
        (tmp_path / "a.mha").write_bytes(meta.encode() + pixels.tobytes())
        nrrd = f"NRRD0004\ntype: ushort\ndimension: 3\nspace: left-posterior-superior\nsizes: {columns} {rows} 1\n"
        nrrd += f"space directions: {' '.join('({},{},{})'.format(*axis) for axis in axes)}\n"
        (tmp_path / "a.nrrd").write_bytes(f"{nrrd}endian: little\nencoding: raw\n\n".encode() + pixels.tobytes())
        for path in (
            nifti(tmp_path / "a.nii", pixels.T[:, :, None], affine),
            nifti(tmp_path / "thin_first.nii", pixels.T[None], affine[:, [2, 0, 1, 3]]),
            dicom(tmp_path / "a.dcm", pixels, **tags),
            tmp_path / "a.mha",
            tmp_path / "a.nrrd",
        ):
            assert np.array_equal(read(path), RAMP), path.name


def test_a_slice_with_no_orientation_is_read_as_stored(tmp_path):
    nibabel.save(nibabel.Nifti1Image(RAMP.T[:, :, None], None), tmp_path / "a.nii")
    assert np.array_equal(read(tmp_path / "a.nii"), RAMP)


@pytest.mark.parametrize("kind", [nibabel.AnalyzeImage, nibabel.Nifti1Pair])
def test_a_header_and_its_pixel_file_are_one_case(kind, tmp_path):
    def write(number, seed):
        values = np.random.default_rng(seed).integers(0, 900, (6, 7, 8, 1)).astype(">i2")
        nibabel.save(kind(values, np.diag([-1, 1, 1.25, 1])), tmp_path / f"{number}.hdr")
        return values[::-1, ..., 0]

    volumes = [write(number, number) for number in range(4)]
    (tmp_path / "other.hdr").write_text("!INTERFILE :=\n")
    (tmp_path / "labels.csv").write_text("image,label\n0.hdr,a\n1.img,b\n2,a\n3.img,b\n")
    found = cohort(tmp_path, test_size=0, val_size=0)
    assert labels_of(found) == {"0.hdr": "a", "1.hdr": "b", "2.hdr": "a", "3.hdr": "b"}
    assert found.preprocess.field_of_view == (6, 7, 10) and np.array_equal(read(tmp_path / "1.hdr"), volumes[1])
    (tmp_path / "0.img").write_bytes((tmp_path / "2.img").read_bytes())
    assert cohort(tmp_path, test_size=0, val_size=0).cases["content"].nunique() == 3
    (tmp_path / "3.img").unlink()
    with refused("3.hdr"):
        cohort(tmp_path)


def headers_only(path, shapes, kind="|u1"):
    """An archive whose arrays claim these shapes, and hold nothing."""
    usual = {f"{side}_images": (4, 8, 8) for side in ("train", "val", "test")}
    usual |= {f"{side}_labels": (4, 1) for side in ("train", "val", "test")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, shape in (usual | shapes).items():
            with archive.open(f"{name}.npy", "w") as stream:
                np.lib.format.write_array_header_1_0(stream, {"descr": kind, "fortran_order": False, "shape": shape})
    return path


@pytest.mark.parametrize(
    "shapes, words",
    [
        ({"train_images": (4, 9000, 9000)}, "16,777,216 values a case"),
        ({"train_images": (2_000_000, 2, 2), "train_labels": (2_000_000, 1)}, "limit of 1,000,000"),
        ({"train_images": (1400, 1000, 1000), "train_labels": (1400, 1)}, "500 times its packed size"),
        ({"val_labels": (4, 50_000)}, "1,000 labels a case"),
        ({"val_labels": (900_000, 900)}, "bytes of labels"),
        ({"test_labels": (5, 1)}, "4 test_images and 5 test_labels"),
    ],
)
def test_an_archive_past_a_limit_is_refused_from_its_headers(shapes, words, tmp_path):
    with refused("a.npz", words):
        cohort(headers_only(tmp_path / "a.npz", shapes))


def test_an_archive_is_read_a_case_at_a_time(tmp_path):
    values = np.broadcast_to(np.arange(200, dtype="u1")[:, None, None], (200, 300, 300))
    np.savez_compressed(tmp_path / "a.npz", images=values, turned=np.asfortranarray(RAMP.reshape(3, 4, 16)))
    tracemalloc.start()
    firsts = [read_row(str(tmp_path / "a.npz"), "images", row)[0, 0] for row in [*range(200), 7]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == [*range(200), 7] and peak < values.size / 4
    assert np.array_equal(read_row(str(tmp_path / "a.npz"), "turned", 1), RAMP[4:8])
