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

import pandas as pd
import torch
from filelock import FileLock

from monai_dtsc.apps.scaffold import bundle_folder, bundle_names, read_bundle
from monai_dtsc.apps.study.plan import BOUND, Run, Study, arms_of, read_study, runs_of
from monai_dtsc.apps.study.summary import summarize
from monai_dtsc.apps.training import settings_of
from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.console import logging_to_console
from monai_dtsc.data import Cohort
from monai_dtsc.data.parallel import usable_cores
from monai_dtsc.errors import InputError, RunError, some
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.model.building import targets_in
from monai_dtsc.model.files import read_record
from monai_dtsc.model.migrations import read_study as read_stored_study
from monai_dtsc.storage import FORMAT, write_json, write_text
from monai_dtsc.templates import config_text, template
from monai_dtsc.training.finalize import add_test_scores
from monai_dtsc.training.presets import all_presets
from monai_dtsc.training.reading import cohort_for
from monai_dtsc.training.run_folder import FREE_KEYS, changed_cases, differences, locked, refuse_inside
from monai_dtsc.training.settings import TrainSettings

log = logging.getLogger(__name__)
# Every run is scored on cases that it did not train on, by its own network. With a safeguard, no run could score under
# its baseline on validation data, and the t-test would be void.
_SHARED_KEYS = {"safeguard": False, "cross_fit": False}


def _settings(config: dict[str, Any], keys: dict[str, Any]) -> TrainSettings:
    settings = settings_of(BundleConfig.of(config, Path(), _SHARED_KEYS | keys))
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
            write_json(folder / "keys.json", {**_SHARED_KEYS, **run.keys, "output_dir": str(folder.absolute())})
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
    stored: dict[str, Any] = (
        read_stored_study(folder) if path.exists() else {"format": FORMAT, "config": config, "runs": {}}
    )
    free = FREE_KEYS - {"preset"} | stored.get("inherited", {}).keys()
    planned = json.loads(
        json.dumps({run.name: {key: value for key, value in run.keys.items() if key not in free} for run in runs})
    )
    begun = [name for name in stored["runs"] if (folder / "runs" / name / "run.json").exists()]
    changes = (
        differences(stored["config"] | {"presets": all_presets(stored["config"]["presets"])}, config) if begun else []
    )
    changes += [line for name in begun if name in planned for line in differences(stored["runs"][name], planned[name])]
    if changes:
        raise InputError(
            f"{folder} holds a study in which {some(dict.fromkeys(changes))}. Undo that, or choose another output_dir."
        )
    write_json(path, stored | {"config": config, "runs": stored["runs"] | planned})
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


@logging_to_console()
def compare(
    study: str | Path | None = None, *, output_dir: str | Path, test: bool = False, jobs: int | None = None, **keys: Any
) -> pd.DataFrame:
    """Train each method and the supervised baseline on the same splits, and return the table of results.

    Runs that are already done are skipped. If any run fails, this raises once the others are done.

    Args:
        study: a YAML file, or the name of a study that ships with the package.
        output_dir: the study's folder.
        test: whether to score the test split, once all choices are made.
        jobs: runs at a time. The default is one for each GPU, or one.
        keys: those of a study file, such as `bundle`, `methods` and `seeds`, and any keys of train.json.

    Example:
        table = monai_dtsc.compare(bundle="isic", dataset_dir="skin", output_dir="study", methods=["dtsc"])
    """
    keys = json.loads(json.dumps(keys, default=os.fspath))
    options = {name: keys.pop(name) for name in list(keys) if name in Study.model_fields}
    return _run_study(read_study(None if study is None else str(study), options, keys), Path(output_dir), test, jobs)


def _config_of(study: Study, folder: Path) -> dict[str, Any]:
    """The train.json of the study's runs. Presets are spelled out, so that a study under way outlives an upgrade."""
    config = read_bundle(study.bundle)
    if config.get("weights") == "@bundle_root":  # an exported bundle, which fine-tunes its own model
        config["weights"] = str(bundle_folder(study.bundle))
    if (folder / "study.json").exists() and study.bundle in (None, *bundle_names()):
        begun = read_stored_study(folder)["config"]
        config |= {key: begun[key] for key in ("method", "presets")}
    return config | {"presets": all_presets(config.get("presets", {}))}


def _inherited(folder: Path) -> dict[str, Any]:
    """What the runs of a study that an earlier release began must share with its earlier ones."""
    keys = read_stored_study(folder).get("inherited", {}) if (folder / "study.json").exists() else {}
    return {key: str(folder.absolute() / value) if key == "groups_from" else value for key, value in keys.items()}


def _run_study(study: Study, folder: Path, test: bool, jobs: int | None) -> pd.DataFrame:
    config, inherited = _config_of(study, folder), _inherited(folder)
    arms = arms_of(study, config.get("method", "dtsc"))
    arms = {arm: inherited | keys for arm, keys in arms.items()}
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
            add_test_scores(folder / "runs" / run.name, settings.trust_code or set(targets_in([config, run.keys])))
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
    return pd.read_csv(folder / ("test.csv" if test else "results.csv"))
