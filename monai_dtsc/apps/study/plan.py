"""What a study is, and the runs that it takes."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field

from monai_dtsc.data.cache import digest
from monai_dtsc.data.settings import Fraction, Keys
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.templates import TEMPLATES

BASELINE, BOUND = "supervised", "all labels"
_PLANNED = {
    "seed": "seeds",
    "label_fraction": "label_fractions",
    "method": "methods",
    "output_dir": "--output_dir",
    "fold": "folds",
    "score_test": "--test",
    "cross_fit": "folds",
}


def _items(value: Any) -> list[Any]:
    values = [text.strip() for text in value.split(",")] if isinstance(value, str) else value
    return list(dict.fromkeys(values)) if isinstance(values, list | tuple) else [values]


class Study(Keys):
    """The keys of a study file. docs/compare.md describes each."""

    bundle: str | None = None
    keys: dict[str, Any] = {}
    methods: Annotated[list[str], BeforeValidator(_items)] = []
    variants: dict[str, dict[str, Any]] = {}
    label_fractions: Annotated[list[Fraction], BeforeValidator(_items), Field(min_length=1)] = [1.0]
    seeds: Annotated[list[int], BeforeValidator(_items), Field(min_length=1)] = [0, 1, 2]
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    all_labels: bool = False
    metric: Literal["auc", "auprc", "accuracy", "balanced_accuracy", "f1"] = "auc"


def read_study(file: str | None, options: dict[str, Any], keys: dict[str, Any]) -> Study:
    """A file's study, with the command line's options and keys on top."""
    content: Any = {}
    if file:
        shipped = {path.stem: path for path in (TEMPLATES / "studies").glob("*.yaml")}
        if not Path(file).is_file() and file not in shipped:
            raise unknown("study", file, shipped)
        try:
            content = dict(yaml.safe_load((Path(file) if Path(file).is_file() else shipped[file]).read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"{file} is not a study: it must be YAML, with keys such as methods and seeds.") from error
    content |= {name: value for name, value in options.items() if value is not None}
    if isinstance(options.get("sweep"), list):
        pairs = [text.partition("=") for text in options["sweep"]]
        try:
            content["sweep"] = {key: yaml.safe_load(f"[{values}]") for key, _, values in pairs}
        except yaml.YAMLError as error:
            raise InputError(f"Cannot read --sweep {options['sweep'][0]}. Write it as KEY=A,B.") from error
    for single in ("label_fraction", "method", "seed"):
        if single in keys:
            content[_PLANNED[single]] = keys.pop(single)
    study = Study.of(content | {"keys": {**content.get("keys", {}), **keys}})
    for key in _PLANNED.keys() & {*study.keys, *study.sweep}:
        raise InputError(f"A study sets {key} itself. Use {_PLANNED[key]}.")
    return study


@dataclass(frozen=True)
class Arm:
    """A row of the table: one method with one setting, at one share of the labels."""

    name: str
    fraction: float
    setting: tuple[tuple[str, str], ...] = ()  # the swept keys, as text

    @property
    def setting_text(self) -> str:
        return ", ".join(f"{key.removeprefix('method_args#')}={value}" for key, value in self.setting)

    def baseline(self) -> "Arm":
        """It shares every swept key but the method's own."""
        return Arm(
            BASELINE, self.fraction, tuple(pair for pair in self.setting if not pair[0].startswith("method_args#"))
        )


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Keys, with those of the method gathered in method_args."""
    keys: dict[str, Any] = {"method_args": {}}
    for key, value in (pair for layer in layers for pair in layer.items()):
        if key.startswith("method_args"):
            keys["method_args"] |= value if key == "method_args" else {re.sub(r"^method_args(#|::)", "", key): value}
        else:
            keys[key] = value
    return keys


def arms_of(study: Study, default: str = "dtsc") -> dict[Arm, dict[str, Any]]:
    """Each arm's keys. A baseline gets all that its methods get, but for their own arguments.

    `default` is the method of a study that names none.
    """
    variants = {
        name: {"method": name} for name in study.methods or ([] if study.variants else [default]) if name != BASELINE
    }
    if taken := {BASELINE, BOUND} & study.variants.keys():
        raise InputError(f"A variant cannot be named '{taken.pop()}'. Rename it.")
    variants |= {name: {"method": "dtsc", **keys} for name, keys in study.variants.items()}
    arms: dict[Arm, dict[str, Any]] = {}
    for fraction, values in product(study.label_fractions, product(*study.sweep.values())):
        swept = dict(zip(study.sweep, values, strict=True))
        setting = tuple((key, str(value)) for key, value in swept.items())
        plain = _merged(study.keys, swept) | {"method": BASELINE, "method_args": {}}
        baseline = Arm("", fraction, setting).baseline()
        arms[baseline] = plain | {"label_fraction": fraction}
        for name, keys in variants.items():
            arms[Arm(name, fraction, setting)] = _merged(study.keys, swept, keys) | {"label_fraction": fraction}
        if study.all_labels and fraction < 1:
            arms[Arm(BOUND, 1.0, baseline.setting)] = plain | {"label_fraction": 1.0}
    return dict(sorted(arms.items(), key=lambda pair: pair[0].name == BOUND))


@dataclass
class Run:
    arm: Arm
    seed: int
    fold: int | None
    keys: dict[str, Any]
    final: bool = False

    @property
    def name(self) -> str:
        """Readable, and different for any two arms."""
        words = re.sub(r"[^\w.=]+", "-", f"{self.arm.name} {self.arm.fraction:g} {self.arm.setting_text}").strip("-")
        place = "final" if self.final else f"seed{self.seed}" + ("" if self.fold is None else f"-fold{self.fold}")
        return f"{words[:80]}-{digest(self.arm.name, self.arm.fraction, self.arm.setting)[:4]}-{place}"


def runs_of(arms: dict[Arm, dict[str, Any]], seeds: list[int], folds: int | None) -> list[Run]:
    """Seed by seed, so that a study cut short has whole pairs. A fold is its run's test split."""
    return [
        Run(
            arm,
            seed,
            fold,
            keys | {"seed": seed, "score_test": fold is not None} | ({} if fold is None else {"fold": fold}),
        )
        for seed, fold, (arm, keys) in product(seeds, range(folds) if folds else [None], arms.items())
    ]
