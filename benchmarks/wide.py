"""Seconds for every command, method and file format, on generated data of one size and of ten times that.

python benchmarks/wide.py [--parts commands methods formats]

The network is the small one and runs are 20 steps, so that the time is that of everything around training.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import itk
import nibabel
import numpy as np
import pandas as pd
import pydicom
from commands import BUNDLES, bundle_command, words_of
from monai.bundle import run as run_bundle
from PIL import Image
from scale import write_images

from monai_dtsc import load_model
from monai_dtsc.data import DataSettings, load_cohort
from monai_dtsc.methods import METHODS

CASES, PICTURES, VOLUMES = 1000, 100, 20
BRIEF = {"backbone": "small", "image_size": 32, "max_steps": 20}
TRAIN, INFER = (BUNDLES / "pneumonia" / f"{name}.json" for name in ("train", "inference"))
Tasks = Iterator[tuple[str, Callable[[], object]]]


def commands(folder: Path, scale: int) -> Tasks:
    data, run, cache = folder / "data", folder / "run", {"cache_dir": folder / "cache"}
    write_images(data, CASES * scale)
    own, keys = [str(Path(sys.executable).with_name("monai-dtsc"))], words_of(**BRIEF, **cache)
    lines = {
        "--help": [*own, "--help"],
        "init": [*own, "init", "isic"],
        "check": [*own, "check", data, *keys],
        "training": bundle_command(TRAIN, dataset_dir=data, output_dir=run, **BRIEF, **cache),
        "inference": bundle_command(INFER, "inference", model_dir=run, dataset_dir=data, output_dir="said"),
        "suggest": [*own, "suggest", run],
        "report": [*own, "report", run, "shared.html"],
        "export": [*own, "export", run, "exported"],
        "label_spreading": [*own, "label_spreading", data, "--output_dir", "spread", *keys],
        "compare, 2 runs": [*own, "compare", "--dataset_dir", data, "--output_dir", "study", "--seeds", "0", *keys],
        "purge": [*own, "purge", *words_of(**cache)],
    }
    for name, line in lines.items():
        yield name, partial(subprocess.run, line, cwd=folder, check=True, capture_output=True)
    yield "load_model and predict", lambda: load_model(run).predict(data)


def methods(folder: Path, scale: int) -> Tasks:
    """From Python, with the files decoded already."""
    write_images(folder / "data", CASES * scale)
    keys = {"dataset_dir": str(folder / "data"), "cache_dir": str(folder / "cache"), **BRIEF}
    train = partial(run_bundle, "training", config_file=str(TRAIN), **keys)
    train(output_dir=str(folder / "first"))
    for method in METHODS:
        yield method, partial(train, method=method, output_dir=str(folder / method))


def _dicom(path: Path, pixels: np.ndarray, **tags: Any) -> None:
    file = pydicom.Dataset()
    file.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    file.update({"SOPClassUID": pydicom.uid.MRImageStorage, "Modality": "MR", **tags})
    file.save_as(path, enforce_file_format=True)


def _series(path: Path, voxels: np.ndarray) -> None:
    path.mkdir()
    tags = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    tags |= {"SeriesInstanceUID": pydicom.uid.generate_uid()}
    for place, pixels in enumerate(voxels):
        _dicom(path / f"{place}.dcm", pixels, ImagePositionPatient=[0, 0, place], **tags)


def formats(folder: Path, scale: int) -> Tasks:
    """From a folder to a split and a full cache. Pictures are 512 x 512, and volumes 32 x 128 x 128."""
    flat = dict.fromkeys(["png", "jpg", "tif", "bmp"], lambda path, pixels: Image.fromarray(pixels).save(path))
    flat |= {"dcm": _dicom, "npy": np.save}
    deep = dict.fromkeys(["nrrd", "mha"], lambda path, voxels: itk.imwrite(itk.image_from_array(voxels), path))
    deep |= {"nii.gz": lambda path, voxels: nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)}
    random = np.random.default_rng(0)
    for ending, write in (flat | deep | {"series": _series}).items():
        count, shape = (PICTURES, (512, 512)) if ending in flat else (VOLUMES, (32, 128, 128))
        names = [f"{number}.{ending}" for number in range(count * scale)]
        (data := folder / ending).mkdir()
        for name in names:
            write(data / name, random.integers(200, size=shape, dtype=np.uint8))
        rows = [(name, "ab"[number % 2], number) for number, name in enumerate(names)]
        pd.DataFrame(rows, columns=["image", "label", "patient"]).to_csv(data / "labels.csv", index=False)
        settings = DataSettings.of({"dataset_dir": data, "cache_dir": folder / "cache"})
        yield ending, partial(load_cohort, settings, lambda dims: 96 if dims == 2 else [64, 64, 16])


def main() -> None:
    parts = {part.__name__: part for part in (commands, methods, formats)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        seconds: dict[str, dict[str, float]] = {}
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                for name, task in parts[part](Path(folder), scale):
                    began = time.perf_counter()
                    task()
                    seconds.setdefault(f"{scale}x", {})[name] = time.perf_counter() - began
        print(pd.DataFrame(seconds).round(1).rename_axis(columns=part), flush=True)


if __name__ == "__main__":
    main()
