"""A training step in the bundle beside its peers, in rows a second. It needs no data and no download.

python benchmarks/step.py [--works resnet18-64 ...] [--rounds 3]

The works are those for the device: a GPU if there is one. semilearn's rows need the package: see usb.py.
"""

import argparse
import copy
import logging
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from commands import pipeline_of
from ignite.engine import Events
from peers import Files, monai_datasets, monai_dtsc_step, semilearn_step
from works import CLASSES, DEVICE, WORKS, Stopwatch, Work, timed

from monai_dtsc.data.parallel import usable_cores
from monai_dtsc.networks import AutocastInferer, has_bf16, to_channels_last

GPU = DEVICE.type == "cuda"
GPU_SECONDS = 170  # for each work, so that the whole command ends within 10 minutes


def ours(work: Work, files: Files, method: str = "dtsc", **keys: Any) -> float:
    folder = files[0][0].parent
    rows = [(file, k % CLASSES if file in files[0] else "", k, "train") for k, file in enumerate(files[0] + files[1])]
    pd.DataFrame(rows, columns=["image", "label", "patient", "split"]).to_csv(folder / "labels.csv", index=False)
    keys = {"method_args": {"scatter_fraction": 0} if method == "dtsc" else {}, "method": method} | keys
    keys |= {"backbone": work.backbone, "pretrained": False, "volumes": "inflate", "image_size": work.size}
    keys |= {"labeled_batch": work.labeled, "unlabeled_batch": work.unlabeled, "max_steps": 10**6}
    keys |= {"labels": str(folder / "labels.csv"), "cache_dir": str(folder.parent / "cache")}
    trainer, watch = pipeline_of("isic", **keys).trainer, Stopwatch(work)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: watch() and trainer.terminate())
    trainer.run()
    return watch.rows_per_second


def limit(work: Work) -> float:
    """The student's forward, backward and optimizer, and the teacher's forward, on a resident batch."""
    student, inferer = to_channels_last(work.network()), AutocastInferer(has_bf16(DEVICE), graphs=GPU)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)
    images = torch.rand(work.rows, *work.shape, device=DEVICE)

    def step() -> None:
        inferer.next_step()
        optimizer.zero_grad()
        (inferer(images, student) - inferer(images, teacher) - 1).square().mean().backward()
        optimizer.step()

    return timed(work, step)


def at_best_workers(peer: Callable[[int], float]) -> Callable[[], float]:
    counts = {min(count, usable_cores()) for count in ((4, 8) if GPU else (0, 1, 2))}
    return partial(peer, max(sorted(counts), key=peer))


def side_by_side(name: str, rounds: int, **cells: Callable[[], float]) -> None:
    """Medians over rounds that take the cells in turn. The first is ours."""
    speeds = zip(*([cell() for cell in cells.values()] for _ in range(rounds)), strict=True)
    medians = dict(zip(cells, map(statistics.median, speeds), strict=True))
    first, *others = medians
    ratios = (f"{key} {medians[key]:.1f} ({medians[first] / medians[key]:.2f}x)" for key in others)
    print(f"{name}: {first} {medians[first]:.1f}", *ratios, sep=", ", flush=True)


def hush() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def measure(name: str, rounds: int, tuned: bool) -> None:
    multiprocessing.set_start_method(None, force=True)  # the peers' workers start as they would for a user
    hush()
    work, other = WORKS[name], ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hush)

    def apart(cell: Callable[..., float], *arguments: Any, **keys: Any) -> float:
        """On a CPU we change how the process allocates memory, which is no part of the peers."""
        return cell(*arguments, **keys) if GPU else other.submit(cell, *arguments, **keys).result()

    with other, tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").mkdir()
        files = work.files(Path(folder, "data"))
        cases = [[{"image": str(file), "label": k % CLASSES} for k, file in enumerate(part)] for part in files]
        own = partial(apart, ours, work, files, fast_gpu=GPU)
        if GPU and work.dims == 2 and work.backbone == "densenet121":  # first, while nothing else holds memory
            paper = work._replace(backbone="cvt13", size=256)
            ours(paper, files, method_args={"bank_size": 65536})
            print(f"cvt13-256, bank of 65,536: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB at most", flush=True)
        ordinary = at_best_workers(partial(monai_dtsc_step, work, monai_datasets(work, cases)))
        cells = {"ours": own, "ordinary": ordinary, "limit": partial(apart, limit, work)}
        if GPU:
            cells["ours_without_fast_gpu"] = partial(own, fast_gpu=False)
        elif work.dims == 2:
            cells["ours_float32"] = partial(own, amp=False)
        side_by_side(f"{name} dtsc", rounds, **cells)
        for method in ("mean_teacher", "fixmatch") if work.dims == 2 and find_spec("semilearn") else ():
            peer = at_best_workers(partial(semilearn_step, work, files, method))
            side_by_side(f"{name} {method}", rounds, ours=partial(own, method), semilearn=peer)
        if tuned:  # last, since compiling may use up the time
            peer = partial(monai_dtsc_step, work, monai_datasets(work, cases, on_device=True), 0, tuned=True)
            side_by_side(f"{name} dtsc", 1, ours=own, tuned=peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["resnet18-128", "densenet121-224", "densenet121-96-3d"] if GPU else list(WORKS)[:3]
    parser.add_argument("--works", nargs="+", choices=WORKS, default=usual)
    parser.add_argument("--rounds", type=int, default=1 if GPU else 3)
    parser.add_argument("--tuned", action="store_true", default=GPU, help="add MONAI with its speed switches on")
    parser.add_argument("--seconds", type=float, default=GPU_SECONDS if GPU else None, help="the limit for each work")
    given = parser.parse_args()

    for name in given.works:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, given.rounds, given.tuned))
        process.start()
        process.join(given.seconds)
        if process.is_alive():
            process.kill()
            print(f"{name}: out of time. For its other rows, run it alone with more --seconds.")
        elif process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
