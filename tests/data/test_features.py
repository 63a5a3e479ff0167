"""The feature cache."""

import pytest
import torch
from monai.transforms import Flipd

from monai_dtsc.cache_folder import purge
from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.networks import Classifier
from monai_dtsc.networks.features import depth_features
from tests.making import class_folders, cohort, save, stripes


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """Reads all cases' features, checks them against the encoder's own, and gives how many had to be computed."""
    class_folders(tmp_path / "data", {"a": 4, "b": 4})
    counts, encode = [], CachedFeatures.encode
    monkeypatch.setattr(
        CachedFeatures, "encode", lambda self, images: counts.append(len(images)) or encode(self, images)
    )

    def read(seed=0, size=16, classes=2, transform=None):
        counts.clear()
        found = cohort(tmp_path / "data", size, cache_dir=tmp_path / "cache")
        torch.manual_seed(seed)
        features = CachedFeatures(found, Classifier("small", 1, classes, (size, size)), transform)
        cases = found.cases[::-1]
        expected = depth_features(features.encoder, features.dataset(cases)[range(len(cases))]["image"])
        assert torch.allclose(features(cases), expected, atol=1e-6)
        return sum(counts)

    return read


def test_features_are_keyed_by_weights_preprocessing_and_pixels(computed, tmp_path):
    assert (computed(), computed(), computed(classes=3)) == (8, 0, 0)
    assert (computed(seed=1), computed(size=24), computed(transform=Flipd("image", 0))) == (8, 8, 8)
    save(tmp_path / "data" / "a" / "001.png", stripes(100))
    save(tmp_path / "data" / "a" / "new.png", stripes(101))
    (tmp_path / "data" / "a" / "002.png").rename(tmp_path / "data" / "b" / "moved.png")
    assert computed() == 2


@pytest.mark.parametrize("ending", ["npy", "note"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-3] + b"\1\2\3"])
def test_damaged_features_are_computed_again(ending, damage, computed, tmp_path):
    computed()
    (file,) = tmp_path.glob(f"cache/*/*/features_*.{ending}")
    file.write_bytes(damage(file.read_bytes()))
    assert (computed(), computed()) == (8, 0)


def test_features_are_private_and_purged(computed, tmp_path):
    computed()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("cache/*/*/features_*")} == {0o600}
    purge(str(tmp_path / "cache"))
    assert computed() == 8


def test_an_interrupted_pass_keeps_what_it_has_saved(computed, monkeypatch):
    monkeypatch.setattr("monai_dtsc.data.features.SAVE_SECONDS", -1)
    monkeypatch.setattr("monai_dtsc.data.features.batch_size_for", lambda *_: 3)
    batches, encode = iter([True, True, False]), CachedFeatures.encode

    def interrupted(self, images):
        if not next(batches, True):
            raise KeyboardInterrupt
        return encode(self, images)

    monkeypatch.setattr(CachedFeatures, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        computed()
    assert computed() == 2
