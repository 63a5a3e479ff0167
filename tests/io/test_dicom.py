import ast
import re

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from monai_dtsc.errors import InputError
from monai_dtsc.io.scan import Source
from monai_dtsc.transforms import Preprocess
from monai_dtsc.transforms.preprocess import load_case
from tests.io.scanner_files import RAMP, add, clip, enhanced, item, long_lut, padded_xray, two_volumes
from tests.making import cohort, dicom, labels_of, refused, stripes


def read(*paths, channel=None):
    return load_case([Source(tuple(map(str, paths)))], channel).values


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    "padding, declared",
    [
        (65535, [("PixelPaddingValue", "US", 65535)]),
        (0, [("PixelPaddingValue", "US", 0)]),
        ((60000, 61000), [("PixelPaddingValue", "US", 61000), ("PixelPaddingRangeLimit", "US", 60000)]),
    ],
)
def test_padding_is_black_and_leaves_the_anatomy_its_grey_levels(padding, declared, photometric, tmp_path):
    values = read(padded_xray(tmp_path / "a.dcm", padding, declared, photometric=photometric))[0]
    anatomy = RAMP if photometric == "MONOCHROME2" else 4020 - RAMP
    assert np.array_equal(values, np.pad(anatomy, 2, constant_values=100))


@pytest.mark.parametrize("padding, declared", [(-8192, 57344), (4000, 4000)])
def test_the_padding_of_a_ct_series_is_air(padding, declared, tmp_path):
    pixels = np.pad(np.full((4, 4), 40, "i2"), 1, constant_values=padding)
    paths = [dicom(tmp_path / f"{z}.dcm", pixels, Modality="CT", ImagePositionPatient=[0, 0, z]) for z in range(3)]
    values = read(*(add(path, ("PixelPaddingValue", "US", declared)) for path in paths))
    assert np.array_equal(values[0, ..., 1], np.pad(np.full((4, 4), 40), 1, constant_values=-1024))


def compressed(path, pixels, syntax, stream, **tags):
    file = pydicom.dcmread(dicom(path, pixels, **tags))
    file.file_meta.TransferSyntaxUID, file.PixelData = syntax, encapsulate([stream])
    file["PixelData"].VR = "OB"
    file.save_as(path)
    return path


def twelve_bit_jpeg(levels):
    """A stream written by hand: a row of flat 8 x 8 blocks, each a difference from the last and an end mark."""
    bits = ""
    for change in np.diff([2048, *levels]).tolist():
        size = abs(change).bit_length()
        bits += f"{size:05b}{change if change > 0 else change + 2**size - 1:0{size}b}0"
    bits += "1" * (-len(bits) % 8)
    segments = [
        (0xDB, [0] + [8] * 64),  # quantisation
        (0xC1, [12, 0, 8, 0, 8 * len(levels), 1, 1, 0x11, 0]),  # 12 bits, and the size
        (0xC4, [0, 0, 0, 0, 0, 16] + [0] * 11 + list(range(16))),  # Huffman tables
        (0xC4, [0x10, 1] + [0] * 16),
        (0xDA, [1, 1, 0, 0, 63, 0]),
    ]
    head = b"".join(bytes([255, marker, 0, len(body) + 2, *body]) for marker, body in segments)
    return b"\xff\xd8" + head + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0") + b"\xff\xd9"


def test_twelve_bit_jpeg_is_decoded(tmp_path):
    levels = [300, 1500, 3300]
    pixels = np.tile(np.repeat(levels, 8), (8, 1)).astype("u2")
    stream = twelve_bit_jpeg(levels)
    path = compressed(tmp_path / "a.dcm", pixels, uid.JPEGExtended12Bit, stream, BitsStored=12, HighBit=11)
    assert np.array_equal(read(path)[0], pixels)


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_htj2k_is_decoded_in_grey_in_colour_and_in_a_series(syntax, tmp_path):
    def write(name, pixels, **tags):
        return compressed(tmp_path / name, pixels, syntax, imagecodecs.htj2k_encode(pixels, reversible=True), **tags)

    signed, color = RAMP.astype("i2") - 1000, np.stack([stripes(seed) for seed in range(3)], axis=-1)
    assert np.array_equal(read(write("grey.dcm", RAMP))[0], RAMP)
    in_color = write("color.dcm", color, photometric="RGB", PhotometricInterpretation="YBR_RCT")
    assert np.array_equal(read(in_color), color.transpose(2, 0, 1))
    series = [write(f"{z}.dcm", signed, Modality="CT", ImagePositionPatient=[0, 0, z]) for z in range(2)]
    assert np.array_equal(read(*series)[0, ::-1, ::-1, 1].T, signed)


@pytest.mark.parametrize(
    "tags_of",
    [
        lambda volume: {"EchoTime": [9, 80][volume]},
        lambda volume: {"EchoNumbers": volume + 1},
        lambda volume: {"TemporalPositionIdentifier": 9 + volume},
        lambda volume: {"DiffusionBValue": 1000.0 * volume},
        lambda volume: {"TriggerTime": 40 * volume},
        lambda volume: {"AcquisitionNumber": volume},
        lambda volume: {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[volume]]},
        lambda volume: {"AcquisitionDate": f"2020010{volume + 1}", "AcquisitionTime": ["235959", "000001"][volume]},
    ],
    ids=lambda tags_of: next(iter(tags_of(0))),
)
def test_repeated_positions_are_sorted_into_volumes_by_their_tags(tags_of, tmp_path):
    values = read(*two_volumes(tmp_path, tags_of), channel="all")
    assert values.min(axis=(1, 2)).tolist() == [[100] * 4, [200] * 4]


@pytest.mark.parametrize(
    "maker, creator, tag, kind",
    [("SIEMENS", "SIEMENS MR HEADER", 0x0019100C, "IS"), ("GE MEDICAL SYSTEMS", "GEMS_PARM_01", 0x00431039, "IS")],
)
def test_a_makers_private_b_value_sorts_volumes(maker, creator, tag, kind, tmp_path):
    def with_b_value(path, volume):
        return add(path, ((tag >> 16, 0x10), "LO", creator), (tag, kind, 800 * volume))

    paths = two_volumes(tmp_path, lambda volume: {"Manufacturer": maker}, with_b_value)
    assert read(*paths, channel=1).min(axis=(1, 2)).tolist() == [[200] * 4]


def test_the_frames_of_an_enhanced_file_are_sorted_by_their_dimensions(tmp_path):
    heights, volumes = [0, 0, 1, 1], [1, 2, 2, 1]
    own = [
        {"FrameContentSequence": [item(DimensionIndexValues=[1, height + 1, volume])]}
        for height, volume in zip(heights, volumes, strict=True)
    ]
    pixels = np.stack([np.full((4, 4), 1024 + volume, "u2") for volume in volumes])
    assert read(enhanced(tmp_path / "a.dcm", pixels, heights, own), channel="all")[:, 0, 0].tolist() == [[1, 1], [2, 2]]


def test_positions_with_different_echoes_are_refused(tmp_path):
    paths = two_volumes(tmp_path, lambda volume: {"EchoTime": [9, 80][volume]})
    add(paths[0], ("EchoTime", "DS", 80))
    with refused("same echoes"):
        read(*paths, channel=0)


@pytest.mark.parametrize("keep_slices", [False, True])
@pytest.mark.parametrize(
    "tags", [{}, {"Modality": "XA", "FrameIncrementPointer": 0x00181063, "FrameTime": 33, "SliceThickness": 1}]
)
def test_a_disc_is_as_wide_in_a_long_clip_as_in_a_short_one(tags, keep_slices, tmp_path):
    preprocess = Preprocess((32, 32, 8), field_of_view=(32, 32, 30), keep_slices=keep_slices)
    for frames in (12, 30, 120):
        widths = (preprocess(clip(tmp_path / "a.dcm", frames, **tags))[0, 16] > 0.5).sum(dim=0)
        assert widths.tolist() == [20] * 8


def test_clips_have_no_field_of_view(tmp_path):
    for name, frames in (("a", 4), ("b", 8)):
        clip(tmp_path / name / "a.dcm", frames)
    found = cohort(tmp_path, test_size=0, val_size=0).preprocess
    assert len(found.size) == 3 and found.field_of_view is None


def test_empty_tags_count_as_absent(tmp_path):
    window = {"WindowCenter": 2000, "WindowWidth": 1000}
    plain = read(dicom(tmp_path / "plain.dcm", RAMP, **window))
    assert np.array_equal(read(dicom(tmp_path / "a.dcm", RAMP, VOILUTFunction="", **window)), plain)
    assert np.array_equal(read(dicom(tmp_path / "b.dcm", RAMP, RescaleSlope=None, RescaleIntercept=None))[0], RAMP)
    assert np.array_equal(read(dicom(tmp_path / "c.dcm", RAMP, RescaleSlope=None, RescaleIntercept=-24))[0], RAMP - 24)


@pytest.mark.parametrize("packed", [False, True])
def test_a_long_voi_lut_of_8_bits_does_not_wrap(packed, tmp_path):
    assert np.array_equal(read(long_lut(tmp_path / "a.dcm", packed))[0], RAMP // 16)


@pytest.mark.parametrize("implicit", [False, True])
def test_files_with_no_preamble_and_no_ending_are_found(implicit, tmp_path):
    for place, name in enumerate("ab"):
        for z in range(3):
            pixels = stripes(place + 2 * z).astype("u2")
            path = dicom(tmp_path / name / f"IM{z}", pixels, Modality="MR", ImagePositionPatient=[0, 0, z])
            bare = pydicom.Dataset(dict(pydicom.dcmread(path).items()))
            pydicom.dcmwrite(path, bare, implicit_vr=implicit, little_endian=True)
            assert b"DICM" not in path.read_bytes()[:132]
    (tmp_path / "a" / "README").write_text("These are scans.")
    (tmp_path / "a" / "log").write_bytes(b"\x08\0\0\0" + b"\xff" * 60)
    assert list(cohort(tmp_path, test_size=0, val_size=0).cases["shape"]) == ["32x32x3"] * 2


def ct_slices(seed):
    return np.stack([stripes(3 * seed + z) for z in range(3)]).astype("u2")


def test_an_enhanced_files_slices_are_cases_that_stay_together(tmp_path):
    for number in range(10):
        enhanced(tmp_path / f"{number}.dcm", ct_slices(number), [0, 2, 4])
    (tmp_path / "labels.csv").write_text("image,label\n" + "".join(f"{n}.dcm,{'ab'[n % 2]}\n" for n in range(10)))
    found = cohort(tmp_path, 32, spatial_dims=2)
    assert labels_of(found) == {f"{n}.dcm/000{z}": "ab"[n % 2] for n in range(10) for z in (1, 2, 3)}
    assert found.cases.groupby(found.cases["image"].str[0])["group"].nunique().eq(1).all()
    second = found.dataset(found.cases)[1]["image"][0].numpy()
    assert np.allclose(second * 2000 - 1000, (ct_slices(0)[1] - 1024.0).clip(-1000), atol=0.02)


@pytest.mark.parametrize("cuts", [[1, 2], [2]], ids=["a file a slice", "a concatenation"])
def test_enhanced_files_that_hold_parts_of_a_volume_are_one_case(cuts, tmp_path):
    tags = {"ConcatenationUID": "1.5"} if cuts == [2] else {}
    for seed, name in enumerate("ab"):
        for heights in np.split(np.arange(3), cuts):
            enhanced(
                tmp_path / name / f"{heights[0]}.dcm", ct_slices(seed)[heights].squeeze(), heights.tolist(), **tags
            )
    found = cohort(tmp_path, test_size=0, val_size=0)
    whole = read(enhanced(tmp_path / "whole.dcm", ct_slices(0), [0, 1, 2]))
    assert len(found.cases) == 2 and np.array_equal(found.preprocess.load(found.cases["sources"][0]).values, whole)


@pytest.mark.parametrize(
    "kind, usual, odd",
    [
        ("screenshot", "CT", {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}),
        ("screenshot", "CT", {"SeriesDescription": "Dose Report"}),
        ("screenshot", "CT", {"SOPClassUID": uid.SecondaryCaptureImageStorage}),
        ("mosaic", "MR", {"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}),
        ("for processing", "MG", {"PresentationIntentType": "FOR PROCESSING"}),
        ("for processing", "DX", {"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}),
    ],
)
def test_screenshots_mosaics_and_raw_xrays_are_not_pooled_with_images(kind, usual, odd, tmp_path):
    tags = {"Modality": usual, "SOPClassUID": uid.CTImageStorage}
    for number in range(6):
        dicom(tmp_path / "ab"[number % 2] / f"{number}.dcm", stripes(number), **tags)
    dicom(tmp_path / "a" / "odd.dcm", stripes(9), **tags | odd)
    with pytest.raises(InputError, match=f"{kind} 1.*odd.dcm") as refusal:
        cohort(tmp_path)
    remedy = ast.literal_eval(re.search(r'--exclude "(.*?)"', str(refusal.value))[1])
    assert len(cohort(tmp_path, exclude=remedy).cases) == 6
    assert len(cohort(tmp_path, decoder=1).cases) == 7
