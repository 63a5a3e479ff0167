"""What train.json leaves to the package: reading its keys and data, and seeing the run through."""

import atexit
import json
import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monai_dtsc import ranks
from monai_dtsc.apps.bundle import Config, bundle_root, logging_to
from monai_dtsc.data import Cohort, load_cohort
from monai_dtsc.data.demo import demo_folder
from monai_dtsc.data.parallel import usable_cores
from monai_dtsc.errors import InputError, RunError
from monai_dtsc.handlers import SemiSupervisedHandler
from monai_dtsc.handlers.resume import ResumeHandler, seed_everything
from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.handlers.training_log import TrainingLogHandler
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.model.files import is_trained_model
from monai_dtsc.model.forward import forward
from monai_dtsc.model.scoring import check_scoring
from monai_dtsc.model.trained import start_from
from monai_dtsc.networks import (
    AutocastInferer,
    Classifier,
    bf16_is_sound,
    has_bf16,
    logits_of,
    to_channels_last,
    unwrap,
)
from monai_dtsc.seeds import derive_seed
from monai_dtsc.storage import write_json
from monai_dtsc.training.budget import steps_within
from monai_dtsc.training.finalize import REFERENCE_CASES, conclude
from monai_dtsc.training.memory import reuse_freed_memory
from monai_dtsc.training.run_folder import claim, locked, refuse_inside
from monai_dtsc.training.selection import SelectionHandler
from monai_dtsc.training.settings import TrainSettings

log = logging.getLogger(__name__)
PACKAGES = ("monai-dtsc", "monai", "torch", "pytorch-ignite", "timm", "numpy")
DEMONSTRATION = (
    "This is generated demonstration data, so its scores say nothing of real cases. "
    "To use your own, add --dataset_dir FOLDER."
)


def cohort_for(settings: TrainSettings) -> Cohort:
    if settings.is_demo:
        if settings.demo is None:
            raise InputError("This bundle has no demonstration data. Give --dataset_dir FOLDER.")
        data = settings.model_copy(update={"dataset_dir": demo_folder(settings.demo, settings.cache_dir)})
    else:
        data = settings
    return load_cohort(data, lambda dims: settings.with_preset(dims).image_size)


def _join_ranks(device: torch.device) -> torch.device:
    """Under torchrun, take this rank's device and join the others."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if launched else device.index or 0)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if launched and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    return device


class TrainingJob:
    """The `job` of train.json. Its attributes are what the config's other entries are built from."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.config = Config("train.json")
        given = self.config.settings(TrainSettings)
        checked_arguments(given.method, given.method_args)
        given.with_preset(2)
        if given.weights and not Path(given.weights).exists():
            raise InputError(
                f"weights: {given.weights} does not exist. Give a file of weights, or a trained model's folder."
            )
        name = "-".join([Path(bundle_root()).name, given.method, *["demo"] * given.is_demo])
        self.folder = Path(given.output_dir or Path("runs", name).absolute())
        refuse_inside(self.folder, given.dataset_dir)
        self.device = _join_ranks(given.chosen_device())

        self.cohort = cohort = cohort_for(given)
        self.settings = settings = given.with_preset(len(cohort.preprocess.size))
        self.method_args = settings.method_defaults.get(settings.method, {}) | given.method_args
        check_scoring(cohort.cases, settings)
        self.preprocess, self.classes, self.task = cohort.preprocess, cohort.classes, cohort.task
        labeled, unlabeled = cohort.side("train", True), cohort.side("train", False)
        self.labeled = cohort.dataset(labeled, labeled=True)
        # A handful of unlabelled cases would otherwise fill most of every batch.
        self.unlabeled = cohort.dataset(unlabeled if len(unlabeled) >= len(labeled) else cohort.side("train"))
        self.labeled.gpu = self.unlabeled.gpu = (
            self.device if settings.fast_gpu and self.device.type == "cuda" else None
        )
        self.workers = (
            min(2, usable_cores() - 1) * (self.device.type == "cuda") if settings.workers is None else settings.workers
        )
        self.bf16 = settings.amp and has_bf16(self.device)
        self.trained_weights = settings.weights if settings.weights and is_trained_model(settings.weights) else None
        self.backbone_weights = None if self.trained_weights else settings.first_weights
        self.epoch_length = math.ceil(
            (len(labeled) + len(unlabeled)) / (settings.labeled_batch + settings.unlabeled_batch)
        )
        self.max_epochs = settings.max_epochs or math.ceil((settings.max_steps or 1) / self.epoch_length)
        seed_everything(derive_seed(settings.seed, "network"))

    def place(self, network: nn.Module) -> nn.Module:
        """The network, checked against the data, on its device and ready for several ranks."""
        if self.trained_weights:
            start_from(network, self.trained_weights, self.classes)
        self.network_config = (
            network.config() if isinstance(network, Classifier) else self.config.resolved("network_def")
        )
        try:
            json.dumps(self.network_config["_target_"] and self.network_config)
        except (TypeError, KeyError):
            raise InputError(
                "network_def must be a _target_ with plain arguments, so that inference can build it again."
            ) from None
        if isinstance(network, Classifier) and (self.trained_weights or self.backbone_weights):
            network.freeze(self.settings.freeze)
        if (
            isinstance(network, Classifier)
            and self.settings.start_at_prevalence
            and self.task.multi_label
            and not self.trained_weights
        ):
            network.start_at_prevalence(self.cohort.marks(self.cohort.side("train", True)))
        network = to_channels_last(network.to(self.device))
        try:
            with torch.no_grad():
                outputs = logits_of(network.eval()(self.labeled[[0, 0]]["image"].to(self.device))).shape[1:]
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            raise InputError(
                f"The network cannot take input of {self.preprocess.channels} x {list(self.preprocess.size)} "
                f"({str(error)[:100]}). Change image_size or backbone"
                + ", or set volumes to slices."
                * (len(self.preprocess.size) == 3)
            ) from error
        if outputs != (len(self.classes),):
            raise InputError(
                f"network_def gives {list(outputs)} outputs a case, but the data has {len(self.classes)} classes."
            )
        return DistributedDataParallel(network) if ranks.world_size() > 1 else network

    def fit(self, trainer: Any, method: SemiSupervisedHandler, handlers: Sequence[Any]) -> None:
        """Train or resume, then score and write the run's files."""
        trainer.logger = logging.Logger("trainer", logging.CRITICAL)  # it would repeat each error
        settings = self.settings.model_dump(mode="json", exclude={"method_args"})
        record = {"settings": settings, "parts": self.config.parts(TrainSettings), "steps": None}
        with ExitStack() as stack:
            ranks.on_first(lambda: stack.enter_context(locked(self.folder)))
            record = ranks.on_first(lambda: claim(self.folder, record, self.cohort.table()))
            if record["finished"]:
                log.info(f"This run is already finished, and is left as it is: see {self.folder / 'report.html'}")
                return
            stack.enter_context(logging_to(self.folder / "log.txt"))
            try:
                self._run(trainer, method, handlers, record)
            except torch.OutOfMemoryError as error:
                raise RunError(
                    f"Out of memory on {self.device}. Lower unlabeled_batch ({self.settings.unlabeled_batch}), "
                    f"labeled_batch ({self.settings.labeled_batch}) or image_size ({self.settings.image_size}), "
                    "or choose a smaller backbone."
                ) from error

    def speed_up(self, trainer: Any) -> None:
        if self.device.type == "cpu":
            reuse_freed_memory()
        elif self.settings.fast_gpu and isinstance(trainer.inferer, AutocastInferer):
            trainer.inferer.graphs = True
            trainer.inferer.attach(trainer)

    def _steps(self, trainer: Any, method: SemiSupervisedHandler) -> int:
        settings, limits = self.settings, [self.settings.max_steps]
        if settings.max_epochs or trainer.state.max_epochs != self.max_epochs:
            limits = [trainer.state.max_epochs * trainer.state.epoch_length, settings.max_epochs and settings.max_steps]
        if settings.max_minutes:
            counts = self.cohort.counts()
            passes = (4 if method.companions else 2) * (settings.validations or 20) + 1
            scored = counts["labeled_val"] * passes + len(self.cohort.side("test"))
            scored += min(REFERENCE_CASES, counts["labeled_train"] + counts["unlabeled_train"])
            limits.append(steps_within(self.began + 60 * settings.max_minutes, trainer, method, scored))
            log.info(f"{limits[-1]} steps fit in max_minutes. To repeat this run, give max_steps in its place.")
        if not any(limits):
            raise InputError("The preset sets no length. Give max_epochs, max_steps or max_minutes.")
        return min(filter(None, limits))

    def _run(
        self, trainer: Any, method: SemiSupervisedHandler, handlers: Sequence[Any], record: dict[str, Any]
    ) -> None:
        settings, network = self.settings, unwrap(trainer.network)
        log.info("\n".join([DEMONSTRATION] * settings.is_demo + [self.cohort.summary()]))
        validation = self.cohort.side("val", True)
        if record["settings"].get("safeguard") and method.unlabeled_loader is not None and len(validation):
            method.add_companion("safeguard", SafeguardHandler())
        self.speed_up(trainer)
        if record["steps"] is None:
            record |= {"steps": self._steps(trainer, method), "versions": {name: version(name) for name in PACKAGES}}
            bf16 = self.bf16 and bf16_is_sound(network, self.labeled[[0]]["image"].to(self.device))
            record["precision"] = "bfloat16" if bf16 else "float16" if trainer.amp else "float32"
            ranks.on_first(lambda: write_json(self.folder / "run.json", record))
        trainer.state.max_epochs, trainer.state.max_iters = None, record["steps"]
        log.info(
            f"Method {settings.method}, preset {settings.preset}: "
            f"{self.network_config.get('backbone', type(network).__name__)} "
            f"for {record['steps']} steps on {self.device}, in {record['precision']}."
        )
        dataset = self.cohort.dataset(validation)

        def predict(candidate: nn.Module) -> np.ndarray:
            return self.task.probabilities(
                forward(candidate, dataset, method.feature_layer, self.bf16, shared=True).logits
            ).numpy()

        times = settings.validations or (20 if settings.max_minutes else math.ceil(record["steps"] / self.epoch_length))
        training_log = TrainingLogHandler(method, self.folder)
        marks = self.cohort.marks(validation)
        selection = SelectionHandler(method, predict, marks, times, training_log, settings.patience, settings.plateau)
        pieces = {
            "log": training_log,
            "network": network,
            "optimizer": trainer.optimizer,
            "method": method,
            "selection": selection,
        }
        extras = [getattr(handler, "lr_scheduler", handler) for handler in handlers]
        pieces |= {f"handler{place}": extra for place, extra in enumerate(extras) if hasattr(extra, "load_state_dict")}
        resume = ResumeHandler(self.folder / "checkpoint.pt", pieces, settings.seed, settings.checkpoint_minutes)
        for handler in (resume, training_log, selection):
            handler.attach(trainer)
        resume.restore(trainer)
        try:
            with resume.catching_signals():
                if trainer.state.iteration < record["steps"] and not selection.stopped:
                    trainer.run()
                resume.save(trainer)
        finally:
            training_log.close()

        rows = settings.labeled_batch + (settings.unlabeled_batch if method.unlabeled_loader is not None else 0)
        facts = {
            "rows_per_second": trainer.state.iteration * rows / training_log.seconds,
            "training_seconds": training_log.seconds,
            "steps": trainer.state.iteration,
            "chosen": selection.best,
        }
        record["history"] = {"losses": training_log.history, "validation": selection.history}
        network.load_state_dict(selection.weights)
        if ranks.rank() == 0:
            conclude(
                self.folder, network, self.network_config, method.feature_layer, self.cohort, settings, record, facts
            )
            write_json(self.folder / "run.json", record | {"finished": True})
            resume.path.unlink()
            log.info("\n".join([f"Results: {self.folder / 'report.html'}"] + [DEMONSTRATION] * settings.is_demo))
