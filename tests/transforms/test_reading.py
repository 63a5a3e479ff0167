import itk
import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from monai_dtsc.io.readers import read_scan
from monai_dtsc.io.scan import Source
from monai_dtsc.transforms import Preprocess
from monai_dtsc.transforms.preprocess import load_case
from tests.making import REAL, cohort, dicom, needs_real_data, refused, save, stripes

GREY = stripes(0)[:24]
COLOR = np.stack([GREY, stripes(1)[:24], stripes(2)[:24]], axis=-1)
VOLUME = np.random.default_rng(0).integers(-1000, 900, (10, 12, 6)).astype("i2")  # along right, anterior, superior
SPACING = (1.0, 1.5, 4.0)


def same(first, second):
    torch.testing.assert_close(first, second, atol=1.01 / 255, rtol=0)


def rotated_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


def with_palette(path):
    picture = Image.fromarray(GREY ^ 0x55)
    picture.putpalette([level ^ 0x55 for level in range(256) for _ in range(3)])
    picture.save(path)


GREY_FORMS = {
    "a.bmp": lambda path: save(path, GREY),
    "a.TIF": lambda path: save(path, GREY.astype("u2") * 257),
    "12bit.png": lambda path: save(path, GREY.astype("u2") * 16),
    "rgba.png": lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
    "palette.png": with_palette,
    "exif.png": rotated_by_exif,
    "exif.tiff": rotated_by_exif,
    "a.npy": lambda path: np.save(path, GREY / 255),
    "a.nii.gz": lambda path: nibabel.save(nibabel.Nifti1Image(GREY.T, np.eye(4)), path),
    "a.mha": lambda path: itk.imwrite(itk.image_from_array(GREY), path),
    "a.dcm": lambda path: dicom(path, GREY),
    "1.2.840.5": lambda path: dicom(path, 4095 - GREY.astype("u2") * 16, photometric="MONOCHROME1"),
    "rescaled.dcm": lambda path: dicom(path, 255 - GREY, RescaleSlope=-2, RescaleIntercept=7),
}
COLOR_FORMS = {
    "a.tiff": lambda path: save(path, COLOR),
    "rgba.png": lambda path: Image.fromarray(COLOR).convert("RGBA").save(path),
    "a.npy": lambda path: np.save(path, COLOR.transpose(2, 0, 1) / 255),
    "a.dcm": lambda path: dicom(path, COLOR, photometric="RGB"),
    "a.mha": lambda path: itk.imwrite(itk.image_from_array(COLOR, is_vector=True), path),
}


@pytest.mark.parametrize("name", GREY_FORMS)
def test_a_grey_picture_is_the_same_tensor_in_every_format(name, tmp_path):
    GREY_FORMS[name](tmp_path / name)
    same(Preprocess((24, 32))(tmp_path / name), Preprocess((24, 32))(save(tmp_path / "plain.png", GREY)))


@pytest.mark.parametrize("name", COLOR_FORMS)
def test_a_colour_picture_keeps_its_values_in_every_format(name, tmp_path):
    COLOR_FORMS[name](tmp_path / name)
    same(Preprocess((24, 32), 3)(tmp_path / name), torch.tensor(COLOR).permute(2, 0, 1) / 255)


def test_voi_window_is_applied(tmp_path):
    file = dicom(tmp_path / "a.dcm", np.array([[0, 100], [150, 4000]], "u2"), WindowCenter=150.5, WindowWidth=101)
    values = read_scan(Source((str(file),))).values.ravel()
    assert (values / values.max()).tolist() == pytest.approx([0, 0, 0.5, 1])


def write_series(folder, values=VOLUME, heights=None, **tags):
    names = np.random.default_rng(1).permutation(values.shape[2])
    for k, name in enumerate(names):
        position = [0, 0, SPACING[2] * k if heights is None else heights[k]]
        pixels = (values[::-1, ::-1, k].T + 1024).astype("u2")
        tags |= {
            "Modality": "CT",
            "PixelSpacing": [SPACING[1], SPACING[0]],
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        dicom(
            folder / f"{tags.get('SeriesInstanceUID', '')}IM{name}",
            pixels,
            ImagePositionPatient=position,
            InstanceNumber=int(name),
            **tags,
        )
    return [Source(tuple(map(str, sorted(folder.iterdir()))))]


def test_a_volume_is_the_same_tensor_in_every_format_and_orientation(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, np.diag([*SPACING, 1]))
    nibabel.save(image, tmp_path / "a.nii")
    nibabel.save(image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), tmp_path / "turned.nii.gz")
    for name in ("a.nrrd", "a.mha", "a.mhd", "a.nhdr"):
        itk.imwrite(itk.imread(tmp_path / "turned.nii.gz"), tmp_path / name)
    files = [path for path in tmp_path.iterdir() if path.suffix != ".raw"]
    preprocess = Preprocess(VOLUME.shape, window=(-1000, 1000), field_of_view=(10, 18, 24))
    for case in (*files, write_series(tmp_path / "series")):
        same(preprocess(case), torch.tensor(VOLUME[None] + 1000) / 2000)


def test_spacing_is_respected(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((8, 8, 8), "f"), np.diag([1, 1, 0.5, 1])), tmp_path / "a.nii")
    nibabel.save(nibabel.Nifti1Image(np.ones((8, 8, 8), "f"), np.diag([4, 1, 2, 1])), tmp_path / "b.nii")
    preprocess = Preprocess((8, 8, 8), window=(0, 1), field_of_view=(8, 8, 8))
    assert preprocess(tmp_path / "a.nii").sum() == 8 * 8 * 4
    assert preprocess(tmp_path / "b.nii").sum() == 8 * 2 * 4  # shrunk evenly, and not cropped


def test_a_missing_slice_is_filled_in_at_its_place(tmp_path):
    heights = np.array([0, 4, 8, 16, 20])
    scan = load_case(write_series(tmp_path, np.broadcast_to(heights, (10, 12, 5)), heights.tolist()))
    assert scan.values[0, 0, 0].tolist() == [0, 4, 8, 12, 16, 20]


def test_two_series_in_a_folder_are_two_cases_and_ct_gets_a_window(tmp_path):
    for k, name in enumerate(("a", "b")):
        write_series(tmp_path / name, VOLUME + k, SeriesInstanceUID=f"1.{k}1")
        write_series(tmp_path / name, VOLUME[::-1] * (k + 1) // 2, SeriesInstanceUID=f"1.{k}2")
    found = cohort(tmp_path, test_size=0, val_size=0)
    assert list(found.cases["shape"]) == ["10x12x6"] * 4 and found.preprocess.window == (-1000, 1000)


def test_a_4d_file_needs_a_choice_of_channel(tmp_path):
    values = np.random.default_rng(0).random((4, 4, 4, 2)).astype("f")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / "a.nii")
    case = [Source((str(tmp_path / "a.nii"),))]
    with refused("2 volumes", "channel"):
        load_case(case)
    assert np.array_equal(load_case(case, 1).values[0], values[..., 1]) and len(load_case(case, "all").values) == 2


def test_a_huge_volume_is_refused_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 2000 2000 2000\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    )
    for name in ("a.nii", "a.mha"):
        with refused("268,435,456"):
            Preprocess((8, 8, 8))(tmp_path / name)


@needs_real_data
@pytest.mark.parametrize("name", [path.name for path in sorted(REAL.glob("formats/dicom/*"))])
def test_real_dicom_files_keep_pydicoms_order_of_brightness(name):
    path = REAL / "formats" / "dicom" / name
    file, scan = pydicom.dcmread(path), read_scan(Source((str(path),)))
    raw = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        raw = pydicom.pixels.apply_color_lut(raw, file)
    ours = np.moveaxis(scan.values, 0, -1) if scan.dims == 2 else scan.values.transpose(3, 2, 1, 0)
    ours = (
        ours[::-1] if name == "eCT_Supplemental.dcm" and np.corrcoef(ours.ravel(), raw.ravel())[0, 1] < 0.999 else ours
    )
    ours = ours.reshape(raw.shape).ravel()[np.argsort(raw.ravel())].astype(float)
    falls = file.PhotometricInterpretation == "MONOCHROME1" or name == "vlut_04.dcm" and ours[0] > ours[-1]
    assert (np.diff(-ours if falls else ours) >= 0).all() and np.ptp(ours) > 0


@needs_real_data
def test_real_volumes_and_series_match_itk_and_nibabel():
    folder = REAL / "formats"
    for path in (*folder.glob("*/*.nhdr"), *folder.glob("*/*.nrrd"), *folder.glob("*/*.mh?")):
        values = read_scan(Source((str(path),))).values[0]
        assert np.array_equal(values if values.ndim == 2 else values.T, itk.array_from_image(itk.imread(path)))
    for path in folder.glob("nifti/*"):
        expected = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()
        assert np.allclose(
            load_case([Source((str(path),))], 0).values[0], expected.reshape(*expected.shape[:3], -1)[..., 0]
        )
    series = {path.name: Source(tuple(map(str, path.iterdir()))) for path in (folder / "dicom_series").iterdir()}
    for name in ("ct_tiny", "ct_head_ge_tilt"):
        assert np.array_equal(
            read_scan(series[name]).values[0].T, itk.array_from_image(itk.imread(folder / "dicom_series" / name))
        )
    with refused("face different ways"):
        read_scan(series["mr_tiny_rotating_mip"])


def test_a_hospital_export_is_filtered_labelled_by_folder_and_stacked(tmp_path):
    for k in range(4):
        for number, name in enumerate(("AX T1", "AX FLAIR", "scout")):
            tags = {"PatientID": f"{k:03d}", "StudyInstanceUID": f"2.{k}", "SeriesInstanceUID": f"3.{k}.{number}"}
            for z in range(3):
                kind = ["ORIGINAL", "PRIMARY", "LOCALIZER" if name == "scout" else "M"]
                path = tmp_path / f"PAT{k}" / "ST0" / f"SE{number}" / f"IM{z}"
                pixels = stripes(100 * k + 10 * number + z).astype("u2")
                dicom(
                    path,
                    pixels,
                    Modality="MR",
                    SeriesDescription=name,
                    ImageType=kind,
                    ImagePositionPatient=[0, 0, z],
                    **tags,
                )
    (tmp_path / "export.csv").write_text("MRN;Diagnosis\n000;a\n001;b\n002;a\n003;b\n")
    with refused("export.csv", "--labels"):
        cohort(tmp_path)
    keys = {"labels": tmp_path / "export.csv"}
    with refused("localiser 4"):
        cohort(tmp_path, **keys)
    with refused("AX FLAIR 4"):
        cohort(tmp_path, exclude="ImageType=LOCALIZER", **keys)
    found = cohort(tmp_path, sequences=["SeriesDescription=*T1", "SeriesDescription=*FLAIR"], **keys)
    assert found.cases[["patient", "label"]].to_numpy().tolist() == [[f"{k:03d}", "ab"[k % 2]] for k in range(4)]
    assert found.preprocess.channels == 2 and found.verified
