import numpy as np
import pytest

from tests.io.scanner_files import nifti
from tests.making import class_folders, cohort, dicom, save, stripes

SHAPE = (10, 10, 10)


def volumes(folder, make, count=8):
    """`make(random, second)` gives a volume of the first or the second class."""
    for number in range(count):
        values = make(np.random.default_rng(number), number % 2)
        nifti(folder / "ab"[number % 2] / f"{number:03d}.nii", values.astype("f4"), np.eye(4))
    return folder


def lesion(random, second, around, noise=5):
    values = random.normal(around, noise, SHAPE)
    values[2:8, 2:8, 2:8] = random.normal(90 if second else 5, noise, (6, 6, 6))
    return values


def padded(values, padding):
    values[:1] = padding
    return values


CT = {
    "in fat": lambda random, second: lesion(random, second, -100),
    "in soft tissue": lambda random, second: lesion(random, second, 40),
    "masked with zeros": lambda random, second: padded(random.normal(90 if second else 5, 8, SHAPE), 0),
    "nothing but the lesion": lambda random, second: random.normal(90 if second else 5, 1, SHAPE).clip(1),
    "padded with -8192": lambda random, second: padded(lesion(random, second, -1000), -8192),
    "padded, with no air": lambda random, second: padded(lesion(random, second, 40), -32768),
    "air in one class": lambda random, second: lesion(random, second, -1000 if second else 40),
}
NOT_CT = {
    "magnitude MR": lambda random, second: padded(random.uniform(100, 400, SHAPE), 0) * random.uniform(0.5, 5),
    "MR that rings": lambda random, second: padded(random.uniform(100, 400, SHAPE), -10),
    "MR crops": lambda random, second: random.uniform(100, 400, SHAPE) * random.uniform(0.5, 2),
    "standardised": lambda random, second: random.normal(0, 1, SHAPE),
    "from 0 to 1": lambda random, second: random.uniform(0.3, 1, SHAPE),
    "from 0 to 255": lambda random, second: random.uniform(60, 255, SHAPE),
    "phase": lambda random, second: random.uniform(-4096, 4096, SHAPE),
}


@pytest.mark.parametrize("name", CT)
def test_ct_without_a_header_keeps_its_hounsfield_units(name, tmp_path):
    found = cohort(volumes(tmp_path, CT[name]), 10)
    middles = found.dataset(found.cases)[range(8)]["image"][:, 0, 3:7, 3:7, 3:7].mean(dim=(1, 2, 3))
    assert (middles * 2000 - 1000).tolist() == pytest.approx([5] * 4 + [90] * 4, abs=3)


@pytest.mark.parametrize("name", NOT_CT)
def test_other_volumes_are_stretched(name, tmp_path):
    assert cohort(volumes(tmp_path, NOT_CT[name]), 10).preprocess.window is None


def test_a_header_that_says_mr_outweighs_the_values(tmp_path):
    for number in range(6):
        pixels = stripes(number).astype("i2") * 8 - 1500
        dicom(tmp_path / "ab"[number % 2] / f"{number}.dcm", pixels, Modality="MR")
    assert cohort(tmp_path).preprocess.window is None


@pytest.mark.parametrize("side", [32, 3], ids=["all over", "in one spot"])
def test_a_rare_class_that_the_sample_misses_keeps_its_colour(side, tmp_path):
    class_folders(tmp_path, {"a": 1, "c": 90})
    for number in range(2):
        pixels = np.stack([stripes(200 + number)] * 3, axis=-1)
        pixels[:side, :side, 0], pixels[:side, :side, 2] = 255, 0
        save(tmp_path / "b" / f"{number}.png", pixels)
    found = cohort(tmp_path, 32)
    assert found.dataset(found.cases)[1]["image"][[0, 2], 1, 1].tolist() == [1, 0]
    assert cohort(tmp_path, 32, decoder=1).preprocess.channels == 1


def test_all_cases_decide_the_window_and_the_field_of_view(tmp_path):
    sampled = np.linspace(0, 69, 24).astype(int)
    for number in range(70):
        values = np.random.default_rng(number).uniform(0, 900, (4, 4, 4)).astype("f4")
        spacing = 1 if number in sampled else 3
        values[0] = 0 if number in sampled else -1000
        nifti(tmp_path / "ab"[number // 35] / f"{number:02d}.nii", values, np.diag([spacing] * 3 + [1]))
    now, before = (cohort(tmp_path, 4, decoder=decoder).preprocess for decoder in (2, 1))
    assert (now.window, now.field_of_view) == ((-1000, 1000), (12, 12, 12))
    assert (before.window, before.field_of_view) == (None, (4, 4, 4))
