import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import nibabel
import numpy as np
import pytest
import torch

from monai_dtsc.apps.cli import main
from monai_dtsc.data import StepLoader, cache
from tests.making import class_folders, cohort, dicom, refused, save, stripes


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "data", {"a": 15, "b": 5})


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], cache._decode
    monkeypatch.setattr(cache, "_decode", lambda how, case: names.append(case[0].files[0][-7:]) or decode(how, case))
    return names


def pixels(found):
    return found.dataset(found.cases)[range(len(found.cases))]["image"]


def test_a_file_is_decoded_again_only_when_it_or_a_setting_changes(folder, decoded):
    before, file = pixels(cohort(folder)), folder / "a" / "002.png"
    times = file.stat()
    os.utime(save(file, stripes(77)), ns=(times.st_atime_ns, times.st_mtime_ns))
    changed = (pixels(cohort(folder)) != before).flatten(1).any(dim=1)
    assert decoded[20:] == ["002.png"] and changed.nonzero().tolist() == [[1]]
    assert pixels(cohort(folder, 8)).shape[-1] == 8 and len(decoded) == 41


def test_interrupted_and_concurrent_builds_give_the_right_pixels(folder, tmp_path, monkeypatch):
    expected, note = pixels(cohort(folder)), cache.Cache.note
    monkeypatch.setattr(cache, "SEGMENT_CASES", 3)

    def dying(self, key, value):
        if len(list(self.folder.glob("*.pixels.npy"))) == 3:
            raise KeyboardInterrupt
        note(self, key, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.Cache, "note", dying)
        cohort(folder, cache_dir=tmp_path / "cache")
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: cohort(folder, cache_dir=tmp_path / "cache"), range(3)):
            assert torch.equal(pixels(found), expected)


def test_cache_is_private_outside_the_data_and_easy_to_purge(folder, tmp_path):
    files = sorted(folder.rglob("*"))
    cohort(folder, cache_dir=tmp_path)
    stored = list((tmp_path / "monai_dtsc_cache").rglob("*"))
    assert stored and not any(path.stat().st_mode & 0o077 for path in stored)
    assert main(["purge", "--cache_dir", str(tmp_path)]) == 0
    assert list(tmp_path.iterdir()) == [folder] and sorted(folder.rglob("*")) == files
    with refused("cache_dir"):
        cohort(folder, cache_dir=folder)


def test_every_bad_file_is_listed_at_once_or_skipped_and_recorded(folder):
    (folder / "a" / "cut.png").write_bytes((folder / "a" / "001.png").read_bytes()[:200])
    (folder / "a" / "empty.dcm").touch()
    np.save(folder / "b" / "nan.npy", np.full((8, 8), np.nan))
    nibabel.save(nibabel.Nifti1Image(np.ones((5, 5, 5), "f"), np.eye(4)), folder / "b" / "volume.nii")
    with refused("4 of the cases", "cut.png", "empty.dcm", "nan.npy: holds NaN", "volume.nii: is 3D among 2D"):
        cohort(folder)
    assert cohort(folder, skip_unreadable=True).table()["note"].str.startswith("skipped").sum() == 4


def test_loader_draws_every_case_and_balances_classes(folder):
    found = cohort(folder)
    dataset = found.dataset(found.cases, labeled=True)
    plain, balanced = (list(islice(StepLoader(dataset, 6, balance=balance), 5)) for balance in (False, True))
    assert sorted(torch.cat([batch["index"] for batch in plain])[:20].tolist()) == list(range(20))
    assert all(batch["label"].sum() == 3 for batch in balanced)
    assert len(torch.cat([batch["index"] for batch in balanced]).unique()) == 20


def another_shape(path):
    if path.suffix == ".npy":
        np.save(path, np.zeros((3, 5), "u1"))
    else:
        path.write_text("[1, 2]")


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "garbage": lambda path: path.write_bytes(b"\xff\x00garbage"),
    "a few bytes changed": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789"),
    "another shape": another_shape,
    "a folder": lambda path: path.unlink() or path.mkdir(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_of_the_cache_is_made_again(damage, folder, tmp_path, decoded):
    dicom(folder / "b" / "099.dcm", stripes(99))
    expected = cohort(folder, cache_dir=tmp_path)
    expected_pixels = pixels(expected)
    for place in range(6):  # the headers, the sample, the near-copies, and a segment's index, pixels and thumbnails
        files = sorted(path for path in tmp_path.glob("monai_dtsc_cache/*/*") if path.suffix != ".lock")
        assert len(files) == 6
        DAMAGE[damage](files[place])
        found = cohort(folder, cache_dir=tmp_path)
        assert torch.equal(pixels(found), expected_pixels) and found.table().equals(expected.table())
    assert len(decoded) == 4 * 21


def test_a_cache_that_is_purged_during_a_run_says_to_run_again(folder, tmp_path):
    found = cohort(folder, cache_dir=tmp_path)
    main(["purge", "--cache_dir", str(tmp_path)])
    with refused("Run the same command again"):
        pixels(found)


def test_a_folder_is_decoded_once_however_its_path_is_spelled(folder, tmp_path, decoded, monkeypatch):
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder / "a")
    for spelling in (folder, folder / "a" / "..", f"{folder}/", tmp_path / "link", ".."):
        assert len(cohort(spelling).cases) == 20
    assert len(decoded) == 20
