"""Small data, networks and runs that the tests share."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from monai.bundle import run as run_bundle
from monai.engines import SupervisedTrainer
from PIL import Image
from torch import nn

from monai_dtsc.data import DataSettings, load_cohort
from monai_dtsc.errors import own_error

ROOT = Path(__file__).parent.parent
REAL = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL.exists(), reason="the public data sets are not beside the checkout")
COLUMNS = ["p_across", "p_down"]
TINY = {
    "method": "dtsc",
    "backbone": "small",
    "image_size": 32,
    "max_steps": 6,
    "labeled_batch": 4,
    "unlabeled_batch": 8,
    "validations": 2,
    "cross_fit": False,
}


def stripes(seed, down=False, size=32):
    """Noise with faint stripes: two classes that are easy to learn, and no two pictures alike."""
    random = np.random.default_rng(seed)
    wave = 40 * np.sin(np.arange(size) * random.uniform(0.5, 0.9) + random.uniform(0, 6))
    return (
        (128 + (wave[None] if down else wave[:, None]) + random.normal(0, 25, (size, size))).clip(0, 255).astype("u1")
    )


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def class_folders(root, counts):
    seed = 0
    for place, (name, count) in enumerate(counts.items()):
        for _ in range(count):
            seed += 1
            save(root / name / f"{seed:03d}.png", stripes(seed, (seed if "unlabeled" in name else place) % 2))
    return root


def with_table(root, text, count=12, name="labels.csv"):
    for number in range(count):
        save(root / f"{number:03d}.png", stripes(number, number % 2))
    (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def dicom(path, pixels, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    if "ImagePositionPatient" in tags:
        file.SOPClassUID = pydicom.uid.CTImageStorage
        tags = {
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [1, 1],
            "SeriesInstanceUID": "1.2.3",
            **tags,
        }
    file.set_pixel_data(pixels, tags.pop("photometric", "MONOCHROME2"), pixels.itemsize * 8)
    file.update({"Modality": "DX", **tags})
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def cohort(folder, size=16, **keys):
    return load_cohort(DataSettings.of({"dataset_dir": folder, "cross_fit": False, **keys}), lambda dims: size)


def decide(probabilities, thresholds):
    """The likeliest class or, with thresholds, every finding that reaches its own."""
    if thresholds is not None:
        return probabilities >= np.asarray(thresholds)
    return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


def labels_of(found):
    return dict(zip(found.cases["image"], found.cases["label"], strict=True))


def config(bundle="pneumonia", name="train"):
    return str(ROOT / "bundles" / bundle / f"{name}.json")


def _plain(keys):
    return {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}


def train(folder, bundle="pneumonia", config_file=None, **keys):
    run_bundle("training", config_file=config_file or config(bundle), **_plain({**TINY, "output_dir": folder, **keys}))
    return folder


def infer(folder, config_file=None, **keys):
    run_bundle(
        "inference", config_file=config_file or config(name="inference"), **_plain({"output_dir": folder, **keys})
    )
    return table(folder / "predictions.csv")


def command(folder, launcher=("-m", "monai.bundle"), **keys):
    words = [word for key, value in {**TINY, "output_dir": folder, **keys}.items() for word in (f"--{key}", str(value))]
    return [sys.executable, *launcher, "run", "training", "--config_file", config(), *words]


def table(path):
    return pd.read_csv(path, keep_default_na=False, dtype={"patient": str, "label": str})


def same_predictions(found, run):
    expected = table(run / "predictions.csv").set_index("image")
    found = found.set_index("image").loc[expected.index]
    assert np.allclose(found[COLUMNS].astype(float), expected[COLUMNS], atol=1e-5)
    assert all(list(found[name]) == list(expected[name]) for name in ("prediction", "label", "review"))


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)


@contextmanager
def refused(*words):
    """Our own error, however MONAI has wrapped it."""
    with pytest.raises((ValueError, RuntimeError)) as caught:
        yield
    if own_error(caught.value) is None:
        raise caught.value
    message = str(own_error(caught.value))
    assert all(word in message for word in words), message


def small_network(seed=0, norm=True, classes=3):
    torch.manual_seed(seed)
    middle = nn.BatchNorm2d(6) if norm else nn.Identity()
    return nn.Sequential(
        nn.Conv2d(1, 6, 3, bias=not norm),
        middle,
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, classes),
    )


def batches(count, rows, seed, shape=(1, 8, 8), labeled=True, findings=False):
    generator = torch.Generator().manual_seed(seed)
    made = [{"image": torch.randn(rows, *shape, generator=generator)} for _ in range(count)]
    for batch in made if labeled else ():
        batch["label"] = torch.randint(3, (rows,), generator=generator)
        if findings:
            batch["label"] = torch.randint(2, (rows, 3), generator=generator).float()
    return made


def trainer_for(network, loader, handlers, epochs=2, loss=None, optimizer=None, **options):
    optimizer = optimizer or torch.optim.Adam(network.parameters(), 0.01)
    loss = loss or nn.CrossEntropyLoss()
    return SupervisedTrainer("cpu", epochs, loader, network, optimizer, loss, train_handlers=handlers, **options)
