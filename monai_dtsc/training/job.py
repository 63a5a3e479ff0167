"""A run: read the keys and the data, train the folds, train the final network, and write the results."""

import logging
import shutil
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from monai_dtsc import ranks
from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.console import logging_to_console, logging_to_file
from monai_dtsc.errors import RunError
from monai_dtsc.handlers.tracking import tracked_training
from monai_dtsc.methods.probe import PROBE
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.model.scoring import check_scoring
from monai_dtsc.networks import bf16_is_sound
from monai_dtsc.storage import write_json
from monai_dtsc.training.budget import planned_steps
from monai_dtsc.training.calibrate import check_decision_keys
from monai_dtsc.training.cross_fit import Folds, fold_steps_for
from monai_dtsc.training.finalize import finalize
from monai_dtsc.training.fit import fit, prepare
from monai_dtsc.training.pipeline import Pipeline
from monai_dtsc.training.presets import with_preset
from monai_dtsc.training.probe.run import ProbePipeline
from monai_dtsc.training.process import join_ranks, reuse_freed_memory, training_on
from monai_dtsc.training.reading import cohort_for
from monai_dtsc.training.run_folder import claim, inherited_keys, locked, refuse_inside
from monai_dtsc.training.settings import TrainSettings
from monai_dtsc.training.stage import Stage

log = logging.getLogger(__name__)
PACKAGES = ("monai-dtsc", "monai", "torch", "pytorch-ignite", "timm", "transformers", "numpy")
DEMONSTRATION = (
    "This is generated demonstration data, so its scores say nothing of real cases. "
    "To use your own, add --dataset_dir FOLDER."
)


def _amp_precision(trainer: Any) -> str:
    """That of the trainer's own `amp`, which does nothing on a CPU."""
    if trainer.amp and trainer.state.device.type == "cuda":
        return str(trainer.amp_kwargs.get("dtype", torch.float16)).removeprefix("torch.")
    return "float32"


class TrainingJob:
    """The `job` of train.json. Making it reads the keys and the data, and `run` trains.

    Args:
        config: the bundle's config. Each stage builds its network, method, trainer and evaluator from it.
    """

    def __init__(self, config: BundleConfig) -> None:
        self.began, self.config = time.monotonic(), config
        given = config.settings(TrainSettings, "train.json")
        checked_arguments(given.method, given.method_args)
        name = f"{config.root.name}-{given.method}" + ("-demo" if given.is_demo else "")
        self.folder = Path(given.output_dir or Path("runs", name).absolute())
        refuse_inside(self.folder, given.dataset_dir)
        given = given.of(inherited_keys(self.folder) | {key: getattr(given, key) for key in given.model_fields_set})
        self.device = join_ranks(given.chosen_device())
        with logging_to_console(), training_on(self.device):
            self.cohort = cohort_for(given)
        self.settings = with_preset(given, len(self.cohort.preprocess.size))
        self.preprocess, self.classes, self.task = self.cohort.preprocess, self.cohort.classes, self.cohort.task
        check_scoring(self.cohort.cases, self.settings)
        check_decision_keys(self.cohort, self.settings)

    def stage(self, fold: int | None = None, labels_alone: bool = False) -> Stage:
        return Stage(self.settings, self.cohort, self.device, self.folder, fold, labels_alone)

    def run(self) -> None:
        """Train, or go on with an unfinished run. A finished one is left as it is."""
        with logging_to_console(), training_on(self.device), ExitStack() as stack:
            final = ProbePipeline(self.config) if self.settings.method == PROBE else Pipeline(self.config)
            final.check()
            settings = self.settings.model_dump(mode="json", exclude={"method_args"})
            record = {"settings": settings, "parts": self.config.parts(TrainSettings), "steps": None}
            ranks.on_first(lambda: stack.enter_context(locked(self.folder)))
            record = ranks.on_first(lambda: claim(self.folder, record, self.cohort.table()))
            if record["finished"]:
                log.info(f"This run is already finished, and is left as it is: see {self.folder / 'report.html'}")
                return
            stack.enter_context(logging_to_file(self.folder / "log.txt"))
            stack.enter_context(tracked_training(self.config.trackers(), self.folder, settings))
            try:
                self._run_stages(final, record)
            except torch.OutOfMemoryError as error:
                raise RunError(
                    f"Out of memory on {self.device}. Lower unlabeled_batch ({self.settings.unlabeled_batch}), "
                    f"labeled_batch ({self.settings.labeled_batch}) or image_size ({self.settings.image_size}), "
                    "or choose a smaller backbone."
                ) from error

    def _run_stages(self, final: Pipeline | ProbePipeline, record: dict[str, Any]) -> None:
        settings, folds = self.settings, Folds(self.folder, self.cohort)
        if self.config.owns_process and self.device.type == "cpu":
            reuse_freed_memory()
        if settings.is_demo:
            log.info(DEMONSTRATION)
        log.info(self.cohort.summary())
        record.setdefault("versions", {name: version(name) for name in PACKAGES})
        if isinstance(final, ProbePipeline):
            facts = ranks.on_first(lambda: self._fit_probes(final, folds, record))
        else:
            facts = self._train_networks(final, folds, record)

        if ranks.rank() == 0:
            record["history"] = facts["history"]
            finalize(final, folds, record, facts)
            write_json(self.folder / "run.json", record | {"finished": True})
            if isinstance(final, Pipeline):
                final.checkpoint.path.unlink(missing_ok=True)
            shutil.rmtree(folds.folder, ignore_errors=True)
            log.info(f"Results: {self.folder / 'report.html'}")
            if settings.is_demo:
                log.info(DEMONSTRATION)

    def _fit_probes(self, final: ProbePipeline, folds: Folds, record: dict[str, Any]) -> dict[str, Any]:
        """Fit every stage on cached features, and return the facts of the final one."""
        record |= {"precision": "float32", "optimizer": {}}
        backbone = final.network_entry["encoder"]["backbone"]
        log.info(f"Method {PROBE}, preset {self.settings.preset}: the frozen features of {backbone}, on {self.device}.")
        return final.fit_stages(folds)

    def _train_networks(self, final: Pipeline, folds: Folds, record: dict[str, Any]) -> dict[str, Any]:
        """Train a network for every stage, and return the facts of the final one."""
        settings = self.settings
        prepare(final)
        self._plan(final, record)

        teaches = final.method.takes_committee
        fold_steps = fold_steps_for(settings, record["steps"])
        for fold in ranks.on_first(folds.waiting):
            log.info(
                f"Cross-fitting, {fold + 1} of {len(folds)}: {fold_steps} steps without the labels of fold {fold}."
            )
            config = self.config.with_entries(job=self, stage=self.stage(fold, labels_alone=teaches))
            folds.train(Pipeline(config), fold_steps, keep_weights=teaches or settings.ensemble)
        if folds:
            log.info(f"The final network: {record['steps']} steps with every label.")
        if folds and teaches:
            final.method.learn_from(folds.networks(final.network))
        return fit(final, record["steps"])

    def _plan(self, final: Pipeline, record: dict[str, Any]) -> None:
        """Fix the run's length in its record, unless it has begun before, and say what will be trained."""
        settings, trainer = self.settings, final.trainer
        if final.method.unlabeled_loader is not None and self.cohort.side("train", False).empty:
            log.info("Every training case has a label, so the unlabelled rows are labelled cases without their labels.")
        if record["steps"] is None:
            bf16 = getattr(trainer.inferer, "enabled", False) and bf16_is_sound(final.network, final.example())
            rates = {"learning_rate": "lr", "weight_decay": "weight_decay"}
            record |= {
                "steps": planned_steps(final, self.began),
                "precision": "bfloat16" if bf16 else _amp_precision(trainer),
                "optimizer": {key: float(trainer.optimizer.defaults.get(own, 0)) for key, own in rates.items()},
            }
            ranks.on_first(lambda: write_json(self.folder / "run.json", record))
        log.info(
            f"Method {settings.method}, preset {settings.preset}: "
            f"{final.network_entry.get('backbone', type(final.network).__name__)} "
            f"for {record['steps']} steps on {self.device}, in {record['precision']}, "
            f"at a learning rate of {record.get('optimizer', {}).get('learning_rate', settings.learning_rate):g}."
        )
