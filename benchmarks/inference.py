"""Our inference bundle beside a stock MONAI one with the same network, on the same files.

python benchmarks/inference.py RUN FOLDER_OF_JPEGS [--files 2000]
"""

import argparse
import json
import logging
import shutil
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from commands import BUNDLES, bundle_command
from monai.bundle import run


def stock_config(model_dir: Path) -> dict[str, Any]:
    model = json.loads((model_dir / "model.json").read_text())
    steps = [
        {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
        {"_target_": "Lambdad", "keys": "image", "func": f"$lambda x: x[:{model['preprocess']['channels']}]"},
        {"_target_": "Resized", "keys": "image", "spatial_size": model["preprocess"]["size"]},
        {"_target_": "ScaleIntensityd", "keys": "image"},
    ]
    pred, meta = "$monai.handlers.from_engine('pred')", "$lambda batch: [case['image'].meta for case in batch]"
    return {
        "imports": ["$import glob"],
        "network_def": model["network"],
        "dataset": {
            "_target_": "Dataset",
            "data": "$[{'image': file} for file in sorted(glob.glob(@dataset_dir + '/*'))]",
            "transform": {"_target_": "Compose", "transforms": steps},
        },
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "$'cuda' if torch.cuda.is_available() else 'cpu'",
            "network": "$@network_def.to('cuda' if torch.cuda.is_available() else 'cpu')",
            "val_data_loader": {
                "_target_": "DataLoader",
                "dataset": "@dataset",
                "batch_size": 64,
                "num_workers": "@workers",
            },
            "postprocessing": {"_target_": "Activationsd", "keys": "pred", "softmax": True},
            "val_handlers": [
                {
                    "_target_": "CheckpointLoader",
                    "load_path": str(model_dir / "model.pt"),
                    "load_dict": {"model": "@network_def"},
                },
                {
                    "_target_": "ClassificationSaver",
                    "output_dir": "@output_dir",
                    "batch_transform": meta,
                    "output_transform": pred,
                },
            ],
        },
        "inference": ["$@evaluator.run()"],
    }


def seconds(config: Path, whole: bool, **keys: Any) -> float:
    """Of the whole command, or of the bundle alone in a process that has MONAI loaded."""
    began = time.perf_counter()
    if whole:
        subprocess.run(bundle_command(config, "inference", **keys), check=True, capture_output=True)
    else:
        run("inference", config_file=str(config), **keys)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=2000)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        scratch, files = Path(name), sorted(given.folder.rglob("*.jp*g"))
        (scratch / "data").mkdir()
        for number in range(given.files):
            shutil.copy(files[number % len(files)], scratch / "data" / f"{number}.jpg")
        stock, ours = scratch / "stock.json", BUNDLES / "pneumonia" / "inference.json"
        stock.write_text(json.dumps(stock_config(given.run)))
        (scratch / "metadata.json").write_text("{}")
        keys = {"dataset_dir": str(scratch / "data"), "output_dir": str(scratch / "out")}
        workers = min((0, 1, 2), key=lambda count: seconds(stock, False, workers=count, **keys))
        for whole, title in ((False, "the bundle alone"), (True, "the whole command")):
            rounds = [
                (seconds(stock, whole, workers=workers, **keys), seconds(ours, whole, model_dir=str(given.run), **keys))
                for _ in range(3)
            ]
            usual, fast = map(statistics.median, zip(*rounds, strict=True))
            print(f"{title}: stock {usual:.1f} s ({workers} workers), ours {fast:.1f} s ({usual / fast:.2f}x)")


if __name__ == "__main__":
    main()
