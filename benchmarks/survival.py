"""Kill a run at random moments and compare its end with an uninterrupted run's. Then watch a long run's memory.

python benchmarks/survival.py [--kills 20]    (Linux)
"""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from commands import BUNDLES, bundle_command

CONFIG = BUNDLES / "pneumonia" / "train.json"
STEPS, PHASE_CHANGE = 500, 100
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def saved_step(folder: Path) -> int:
    path = folder / "checkpoint.pt"
    return torch.load(path, weights_only=True)["step"] if path.exists() else 0


def kill_and_resume(scratch: Path, kills: int) -> None:
    def command(name: str) -> list[str]:
        return bundle_command(
            CONFIG,
            output_dir=scratch / name,
            max_steps=STEPS,
            checkpoint_minutes=0,
            device="cpu",
            method="dtsc",
            cross_fit=False,
        )

    chance, folder, stops, torn = random.Random(0), scratch / "killed", [], 0
    moments = sorted(
        [PHASE_CHANGE - 3, PHASE_CHANGE - 1, PHASE_CHANGE, *chance.sample(range(1, STEPS - 10), kills - 3)]
    )
    for number, moment in enumerate(moments):
        before = saved_step(folder)
        with subprocess.Popen(command("killed"), **QUIET) as process:
            while saved_step(folder) < max(moment, before + 1):
                assert process.poll() is None
                time.sleep(0.005 if saved_step(folder) > before else 0.02)
            if number % 2:
                time.sleep(chance.uniform(0, 0.02))
            else:
                while not list(folder.glob(".checkpoint*.part")):
                    assert process.poll() is None
            process.kill()
        stops.append(saved_step(folder))
        torn += bool(list(folder.glob(".checkpoint*.part")))
    for name in ("killed", "whole"):
        subprocess.run(command(name), check=True, **QUIET)
    first, second = (torch.load(scratch / name / "model.pt", weights_only=True) for name in ("killed", "whole"))
    print(f"Killed after steps {stops}, {torn} times in mid-write.")
    print("Weights identical:", all(torch.equal(first[key], second[key]) for key in first))
    print(
        "Predictions identical:",
        len({(scratch / name / "predictions.csv").read_bytes() for name in ("killed", "whole")}) == 1,
    )


def watch_memory(scratch: Path) -> None:
    command = bundle_command(
        CONFIG, output_dir=scratch / "long", max_steps=5000, device="cpu", method="dtsc", cross_fit=False
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("Step") and " of " in line and int(line.split()[1]) % 500 == 0:
                pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                print(f"Step {line.split()[1]}: {pages / 256:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    with tempfile.TemporaryDirectory() as name:
        kill_and_resume(Path(name), parser.parse_args().kills)
        watch_memory(Path(name))
