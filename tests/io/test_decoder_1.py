"""Stored models must get the pixels that they were trained on. The values here were written by release 0.3.0."""

import zlib

import numpy as np
import pytest

from monai_dtsc.data.cache import content_of
from monai_dtsc.io.scan import Source
from monai_dtsc.transforms import Preprocess
from tests.io.scanner_files import CHANGED_SINCE_DECODER_1, enhanced
from tests.making import cohort, dicom, stripes

# For each case its `content`, and a checksum of its input.
WRITTEN = {
    "padded X-ray": ("5403b4d498fb3fed6704a349", 1272968832),
    "padded series": ("b79cc24161e368a3791ed93d", 3200652342),
    "long LUT": ("cd2358e079beafddc9d58b92", 3476818398),
    "intercept alone": ("f6b30ed6998f3e41d6705ed6", 760352372),
    "DICOM slice": ("f6b30ed6998f3e41d6705ed6", 760352372),
    "NIfTI slice": ("f6b30ed6998f3e41d6705ed6", 760352372),
    "two echoes": ("aca8fe948655098c26bceaf7", 874259057),
    "cine": ("395dcf082f01866af63e47c7", 64780238),
}


@pytest.mark.parametrize("name", CHANGED_SINCE_DECODER_1)
def test_decoder_1_gives_the_pixels_of_0_3_0(name, tmp_path):
    write, keys = CHANGED_SINCE_DECODER_1[name]
    sources = [Source(tuple(map(str, np.atleast_1d(write(tmp_path)))))]
    found = {}
    for decoder in (1, 2):
        preprocess = Preprocess(**keys, decoder=decoder)
        scan = preprocess.load(sources)
        found[decoder] = content_of(scan), zlib.crc32(preprocess.compact(scan).tobytes())
    assert found[1] == WRITTEN[name] != found[2]


def test_decoder_1_groups_files_into_the_cases_of_0_3_0(tmp_path):
    for seed, name in enumerate("ab"):
        for height in range(2):
            enhanced(tmp_path / name / f"{height}.dcm", stripes(2 * seed + height).astype("u2"), [height])
    bare = dicom(tmp_path / "a" / "IM1", stripes(9))
    bare.write_bytes(bare.read_bytes()[132:])
    found = cohort(tmp_path, decoder=1, test_size=0, val_size=0)
    assert list(found.cases["image"]) == ["a/0.dcm", "a/1.dcm", "b/0.dcm", "b/1.dcm"]
