"""A DT-SC step in the bundle, beside the same step written the ordinary MONAI way.

python benchmarks/step.py FOLDER_OF_JPEGS [--sizes 64 128]
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch
import torch.nn.functional as F
from ignite.engine import Events
from monai import transforms
from monai.bundle import create_workflow
from monai.data import CacheDataset, DataLoader
from monai.engines import SupervisedTrainer

LABELED, UNLABELED, WARM, TIMED, CASES = 16, 48, 4, 16, 1400
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BUNDLE = Path(__file__).parent.parent / "bundles" / "isic" / "train.json"


def rows_per_second(trainer: SupervisedTrainer) -> float:
    times: list[float] = []

    @trainer.on(Events.ITERATION_COMPLETED)
    def note() -> None:
        if trainer.state.iteration in (WARM, WARM + TIMED):
            torch.get_device_module(DEVICE).synchronize()
            times.append(time.perf_counter())

    trainer.state.max_epochs, trainer.state.epoch_length = 1, WARM + TIMED
    trainer.run()
    return TIMED * (LABELED + UNLABELED) / (times[1] - times[0])


def ours(files: list[Path], size: int, amp: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        rows = [(file, k % 3 if k < 300 else "", k) for k, file in enumerate(files)]
        pd.DataFrame(rows, columns=["image", "label", "patient"]).to_csv(f"{folder}/labels.csv", index=False)
        keys = {
            "backbone": "resnet18",
            "pretrained": False,
            "image_size": size,
            "unlabeled_batch": UNLABELED,
            "amp": amp,
        }
        keys |= {"labels": f"{folder}/labels.csv", "method_args": {"scatter_fraction": 0}}
        with tempfile.TemporaryDirectory() as cache:
            return rows_per_second(create_workflow(config_file=str(BUNDLE), cache_dir=cache, **keys).trainer)


def stock_datasets(files: list[Path], size: int) -> list[CacheDataset]:
    views = ["image", "other"]
    chain = [transforms.LoadImaged("image", ensure_channel_first=True), transforms.Resized("image", (size, size))]
    chain += [transforms.ScaleIntensityd("image"), transforms.CopyItemsd("image", names="other")]
    for key in views:
        chain += [
            transforms.RandAffined(
                key, prob=1, rotate_range=3.14, scale_range=(0.15, 0.15), translate_range=(0.06 * size,) * 2
            ),
            transforms.RandFlipd(key, 0.5, 1),
            transforms.RandAdjustContrastd(key, 1, (0.8, 1.2)),
            transforms.RandScaleIntensityd(key, 0.15, 1),
        ]
    cases = [{"image": str(file), "label": k % 3} for k, file in enumerate(files)]
    return [CacheDataset(part, transforms.Compose(chain), progress=False) for part in (cases[:300], cases[300:])]


def stock(datasets: list[CacheDataset], workers: int) -> float:
    options = {"shuffle": True, "drop_last": True, "num_workers": workers, "persistent_workers": workers > 0}
    labeled, unlabeled = (
        DataLoader(datasets[0], batch_size=LABELED, **options),
        iter(DataLoader(datasets[1], batch_size=UNLABELED, **options)),
    )
    student = timm.create_model("resnet18", num_classes=3).to(DEVICE)
    teacher, optimizer = copy.deepcopy(student), torch.optim.Adam(student.parameters(), 1e-4)
    pool = [torch.zeros(1024, 512, device=DEVICE)]

    def features(network: Any, images: torch.Tensor) -> torch.Tensor:
        return network.forward_head(network.forward_features(images), pre_logits=True)

    def iteration(engine: SupervisedTrainer, batch: dict[str, Any]) -> dict[str, float]:
        more = next(unlabeled)
        first, second = (
            torch.cat([batch[key].as_tensor(), more[key].as_tensor()]).to(DEVICE) for key in ("image", "other")
        )
        own = features(student, first)
        with torch.no_grad():
            b = F.normalize(features(teacher, second))
        a = F.normalize(own)
        loss = F.cross_entropy(student.fc(own[:LABELED]), batch["label"].to(DEVICE))
        loss = loss + (a - b).square().sum(1).mean() + (a @ pool[0].T - b @ pool[0].T).square().sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        pool[0] = torch.cat([pool[0], (a.detach() + b) / 2])[-1024:]
        for mine, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            mine.data.mul_(0.9).add_(theirs.data, alpha=0.1)
        return {"loss": loss.item()}

    return rows_per_second(
        SupervisedTrainer(
            DEVICE, 1, labeled, student, optimizer, F.cross_entropy, iteration_update=iteration, decollate=False
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    files = sorted(given.folder.absolute().rglob("*.jp*g"))[:CASES]
    for size in given.sizes:
        datasets = stock_datasets(files, size)
        workers = max(sorted({0, 1, 2, min(torch.get_num_threads(), 8)}), key=lambda count: stock(datasets, count))
        rounds = [
            (stock(datasets, workers), ours(files, size, True), ours(files, size, False)) for _ in range(given.repeats)
        ]
        usual, fast, plain = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{size} pixels, rows a second: ordinary {usual:.0f} ({workers} workers), "
            f"ours {fast:.0f} ({fast / usual:.2f}x), ours in float32 {plain:.0f} ({plain / usual:.2f}x)"
        )


if __name__ == "__main__":
    main()
