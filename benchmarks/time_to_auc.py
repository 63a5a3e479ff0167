"""Training time until the bundle has the validation AUC that ordinary MONAI reaches in 1,000 steps.

python benchmarks/time_to_auc.py BUNDLE DATA OUT [--seed 0]

Both train ResNet-18 at 128 pixels, on one core and a tenth of the labels. Neither is charged for reading files or for
validation, and the peer is charged at the pace of its fastest 50 steps.

OUT keeps what is finished, so the command can be stopped and run again.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from commands import BUNDLES, bundle_command, metrics_of
from monai.data import CacheDataset, DataLoader
from monai.networks import eval_mode
from monai.transforms import Compose
from monai.utils import set_determinism
from peers import monai_datasets, monai_dtsc, monai_reading
from works import WORKS

from monai_dtsc.data import load_cohort
from monai_dtsc.metrics import mean_auc
from monai_dtsc.networks import Classifier
from monai_dtsc.networks.tap import plain
from monai_dtsc.training.settings import TrainSettings

WORK, STEPS, EVERY = WORKS["resnet18-128"], 1000, 50
OUR_STEPS = (100, 200, 400)


def ordinary(config: Path, keys: dict[str, Any], upright: bool) -> list[dict[str, float]]:
    """The better validation AUC of student and teacher, as training goes on."""
    cohort = load_cohort(TrainSettings.of_bundle(json.loads(config.read_text()), keys), lambda _: WORK.size)
    sides = [cohort.side("train", True), cohort.side("train", False), cohort.side("val", True)]
    *training, validation = (
        [
            {"image": str(Path(keys["dataset_dir"], image)), "label": label}
            for image, label in zip(side["image"], cohort.marks(side).argmax(1), strict=True)
        ]
        for side in sides
    )
    set_determinism(keys["seed"])
    student = Classifier(WORK.backbone, 3, len(cohort.classes), WORK.shape[1:], weights="pretrained")
    step, teacher = monai_dtsc(WORK, student, monai_datasets(WORK, training, upright=upright), 0)
    batches = DataLoader(CacheDataset(validation, Compose(monai_reading(WORK)), progress=False), batch_size=32)

    def auc(network: Classifier) -> float:
        with eval_mode(network):
            outputs = [network(plain(batch["image"])).softmax(1) for batch in batches]
        return mean_auc(np.concatenate(outputs), cohort.marks(sides[-1]))

    curve, seconds = [], 0.0
    for done in range(EVERY, STEPS + 1, EVERY):
        began = time.process_time()
        for _ in range(EVERY):
            step()
        seconds += time.process_time() - began
        curve.append({"steps": done, "seconds": seconds, "auc": max(auc(student), auc(teacher))})
        print(curve[-1], flush=True)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=["pneumonia", "isic"])
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    torch.set_num_threads(1)
    config, kept = BUNDLES / given.bundle / "train.json", given.out / f"ordinary-seed{given.seed}.json"
    keys = {"dataset_dir": given.data, "label_fraction": 0.1, "seed": given.seed}
    if not kept.exists():
        given.out.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(ordinary(config, keys, upright=given.bundle == "pneumonia")))
    curve = json.loads(kept.read_text())
    best = max(curve, key=lambda point: point["auc"])
    best["seconds"] = best["steps"] / EVERY * np.diff([point["seconds"] for point in curve]).min()
    print(f"ordinary: AUC {best['auc']:.4f} after {best['steps']} steps, {best['seconds']:.0f} s")

    keys |= {"backbone": WORK.backbone, "image_size": WORK.size, "device": "cpu", "score_test": False}
    for steps in OUR_STEPS:  # each is a run of its own, since the schedule follows the run's length
        folder = given.out / f"ours-seed{given.seed}-steps{steps}"
        command = bundle_command(config, **keys, max_steps=steps, output_dir=folder)
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        metrics = metrics_of(folder)
        auc, seconds = metrics["val"]["auc"], metrics["training_seconds"]
        print(f"ours: AUC {auc:.4f} after {steps} steps, {seconds:.0f} s ({seconds / best['seconds']:.2f} of the time)")
        if auc >= best["auc"]:
            break


if __name__ == "__main__":
    main()
