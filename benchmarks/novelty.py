"""The share of other pictures, and of its own test cases, that a run flags as unlike training.

python benchmarks/novelty.py FOLDER_OF_OTHER_JPEGS RUN [RUN ...]
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

import monai_dtsc

if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).rglob("*.jp*g"))
    with tempfile.TemporaryDirectory() as scratch:
        for mode in ("RGB", "L"):
            Path(scratch, mode).mkdir()
            for number, file in enumerate(files[:: max(1, len(files) // 500)]):
                Image.open(file).convert(mode).save(Path(scratch, mode, f"{number}.png"), compress_level=1)
        rows = []
        for run in sys.argv[2:]:
            model = monai_dtsc.load_model(run)
            tables = {
                "as they are": model.predict(Path(scratch, "RGB")),
                "made grey": model.predict(Path(scratch, "L")),
            }
            tables["own test cases"] = pd.read_csv(Path(run, "predictions.csv"))
            rows.append({name: 100 * table["unlike_training"].mean() for name, table in tables.items()})
    print(pd.DataFrame(rows).agg(["mean", "std", "min", "max"]).round(1).to_string())
