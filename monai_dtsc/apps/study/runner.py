"""Running a study: each run is the bundle command in a process of its own."""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from monai_dtsc.apps.scaffold import bundle_names, config_text, read_bundle, template
from monai_dtsc.apps.study.plan import BOUND, Run, Study, arms_of, runs_of
from monai_dtsc.apps.study.summary import summarize
from monai_dtsc.apps.training import cohort_for
from monai_dtsc.data import Cohort
from monai_dtsc.data.parallel import usable_cores
from monai_dtsc.errors import InputError, RunError, some, unknown
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.model.files import read_record
from monai_dtsc.storage import FORMAT, read_versioned, write_json, write_text
from monai_dtsc.training.finished_run import add_test_scores
from monai_dtsc.training.run_folder import FREE_KEYS, changed_cases, differences, locked, refuse_inside
from monai_dtsc.training.settings import TrainSettings

log = logging.getLogger(__name__)


def _settings(config: dict[str, Any], keys: dict[str, Any]) -> TrainSettings:
    for key in keys:
        if key not in TrainSettings.model_fields and key.replace("::", "#").partition("#")[0] not in config:
            raise unknown("key", key, {*TrainSettings.model_fields, *config})
    settings = TrainSettings.of_bundle({key: value for key, value in (config | keys).items() if value is not None}, {})
    checked_arguments(settings.method, settings.method_args)
    return settings


def _finished(folder: Path) -> bool:
    return (folder / "run.json").exists() and read_record(folder, finished=False)["finished"]


class _Launcher:
    """Runs the bundle command, one process to a GPU or to a share of the cores."""

    def __init__(self, folder: Path, jobs: int | None) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (visible.split(",") if visible else list(map(str, range(64))))[: torch.cuda.device_count()]
        self.folder, self.jobs = folder, jobs or len(gpus) or 1
        self.slots: queue.Queue[dict[str, str]] = queue.Queue()
        for job in range(self.jobs):
            threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // self.jobs))} if self.jobs > 1 else {}
            self.slots.put(threads | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {}))
        self.processes: list[subprocess.Popen[bytes]] = []
        self.stopping = False

    def _one(self, run: Run) -> str | None:
        """Why the run failed, if it did."""
        folder, slot = self.folder / "runs" / run.name, self.slots.get()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):  # a run that outlived a killed study may still be going
                if _finished(folder):
                    return None
            # With a safeguard no run could score under its baseline on validation data, and the t-test would be void.
            write_json(folder / "keys.json", {"safeguard": False, **run.keys, "output_dir": str(folder.absolute())})
            command = [
                sys.executable,
                "-m",
                "monai.bundle",
                "run",
                "training",
                "--config_file",
                str(self.folder / "train.json"),
            ]
            with open(folder / "console.txt", "wb") as console:
                if self.stopping:
                    return "stopped"
                process = subprocess.Popen(
                    [*command, "--args_file", str(folder / "keys.json")],
                    stdout=console,
                    stderr=console,
                    env=os.environ | slot,
                )
                self.processes.append(process)
                process.wait()
        finally:
            self.slots.put(slot)
        last = ["", *(folder / "console.txt").read_text(errors="replace").strip().splitlines()][-1]
        failure = None if _finished(folder) else f"{run.name} (exit {process.returncode}: {last[:200]})"
        log.info(f"Failed: {failure}" if failure else f"Finished {run.name}")
        return failure

    def run(self, runs: list[Run]) -> list[str]:
        waiting = [run for run in runs if not _finished(self.folder / "runs" / run.name)]
        log.info(f"{len(waiting)} of {len(runs)} runs to do, {self.jobs} at a time.")
        main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number)) if main else None
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                return [failure for failure in pool.map(self._one, waiting) if failure]
            finally:  # after Ctrl-C or SIGTERM, the runs under way save and stop
                self.stopping = True
                for process in self.processes:
                    process.terminate()
                if main:
                    signal.signal(signal.SIGTERM, before)


def _claim(folder: Path, config: dict[str, Any], runs: list[Run]) -> None:
    """Refuse to mix these runs with others of the same names that were made differently."""
    path = folder / "study.json"
    if not path.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} holds something other than a study. Choose another output_dir.")
    stored: dict[str, Any] = read_versioned(path) if path.exists() else {"format": FORMAT, "config": config, "runs": {}}
    planned = json.loads(
        json.dumps({run.name: {key: value for key, value in run.keys.items() if key not in FREE_KEYS} for run in runs})
    )
    begun = [name for name in stored["runs"] if (folder / "runs" / name / "run.json").exists()]
    changes = differences(stored["config"], config) if begun else []
    changes += [line for name in begun if name in planned for line in differences(stored["runs"][name], planned[name])]
    if changes:
        raise InputError(
            f"{folder} holds a study in which {some(dict.fromkeys(changes))}. Undo that, or choose another output_dir."
        )
    write_json(path, {"format": FORMAT, "config": config, "runs": stored["runs"] | planned})
    write_text(folder / "train.json", config_text(config))
    write_text(folder / "logging.conf", template("logging.conf"))
    write_json(folder / "metadata.json", {})


def _check_data(folder: Path, config: dict[str, Any], runs: list[Run]) -> None:
    done = next((run for run in runs if _finished(folder / "runs" / run.name)), None)
    if done and (
        changed := changed_cases(folder / "runs" / done.name, cohort_for(_settings(config, done.keys)).table())
    ):
        raise InputError(
            f"The data has changed since the study in {folder} began: {some(changed)}. Choose another output_dir."
        )


def compare(study: Study, folder: Path, test: bool = False, jobs: int | None = None) -> None:
    """Do the runs that are not yet done, and write the tables. Raises at the end if any run failed."""
    config = read_bundle(study.bundle)
    if (folder / "study.json").exists() and study.bundle in (None, *bundle_names()):  # it outlives an upgrade
        begun = read_versioned(folder / "study.json")["config"]
        config |= {key: begun[key] for key in ("method", "presets")}
    arms = arms_of(study, config.get("method", "dtsc"))
    if config.get("weights") == "@bundle_root":  # an exported bundle, which fine-tunes its own model
        config["weights"] = str(Path(study.bundle or "").absolute())
    settings = [_settings(config, keys) for keys in arms.values()][0]
    refuse_inside(folder, settings.dataset_dir)
    cohort: Cohort = cohort_for(settings)  # fills the cache, and finds bad input before any run
    folds = int(cohort.cases["fold"].max()) + 1 or None
    if test and folds:
        raise InputError("Cross-validation scores its folds, not the test split. Leave out --test.")
    runs = runs_of(arms, study.seeds, folds)
    with locked(folder):
        _claim(folder, config, runs)
        _check_data(folder, config, runs)
        launcher = _Launcher(folder, jobs)
        failures = launcher.run(runs)
        done = [run for run in runs if _finished(folder / "runs" / run.name)]
        if not done:
            raise RunError(f"Every run failed, such as {failures[0]}.")
        for run in done if test else ():
            add_test_scores(folder / "runs" / run.name)
        text, ranking = summarize(study, done, folder, "test" if test else "folds" if folds else "val", len(failures))
        if folds and not failures:
            best = next(arm for arm in ranking if arm.name != BOUND)
            final = Run(
                best, study.seeds[0], None, arms[best] | {"seed": study.seeds[0], "score_test": False}, final=True
            )
            failures += _Launcher(folder, jobs).run([final])
            text += f"\nThe final model ({best.name}), trained across all folds: {folder / 'runs' / final.name}"
    log.info(f"\n{text}\nTables and curves: {folder}")
    if failures:
        raise RunError(f"{len(failures)} of the runs failed: {some(failures)}. Run the same command to try them again.")
