"""The `monai-dtsc` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_dtsc import __version__
from monai_dtsc.console import logging_to_console
from monai_dtsc.errors import InputError, own_error


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number of 1 or more")
    return int(text)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() == "true"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("monai-dtsc", description="Semi-supervised medical image classification.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, keys: bool = False) -> argparse.ArgumentParser:
        epilog = "Any key of train.json can follow, as --KEY VALUE." if keys else None
        return commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)

    init = command("init", "write out a bundle")
    init.add_argument("name", help="such as pneumonia, isic or alzheimer")
    init.add_argument("folder", nargs="?", type=Path, help="default: NAME")

    check = command("check", "show what training would see in a folder", keys=True)
    check.add_argument("folder")
    check.add_argument("--bundle", help="whose keys and perturbations to use: a name or a folder")
    check.add_argument("--sheet", type=Path, default=Path("contact_sheet.png"), help="default: %(default)s")

    compare = command("compare", "say whether the unlabelled data helped", keys=True)
    compare.add_argument("study", nargs="?", help="a YAML file, or the name of a study that ships with the package")
    compare.add_argument("--bundle", help="a name or a folder")
    compare.add_argument("--output_dir", type=Path, required=True, help="the study's folder")
    compare.add_argument("--methods", help="such as dtsc,noteacher; supervised is always run")
    compare.add_argument("--label_fractions", help="such as 0.05,0.1")
    compare.add_argument("--seeds", help="default: 0,1,2")
    compare.add_argument(
        "--sweep", action="append", metavar="KEY=A,B", help="a key, or method_args#NAME, and its values"
    )
    compare.add_argument(
        "--all_labels", action="store_true", default=None, help="add supervised training on all labels"
    )
    compare.add_argument("--metric", help="what the verdict rests on; default: auc")
    compare.add_argument("--test", action="store_true", help="score the test split, once all choices are made")
    compare.add_argument("--jobs", type=_count, help="runs at a time; default: one for each GPU, or one")

    spreading = command("label_spreading", "label a graph of fixed features, with no training", keys=True)
    spreading.add_argument("folder")
    spreading.add_argument("--output_dir", type=Path, required=True)
    spreading.add_argument("--bundle", help="whose keys to use: a name or a folder")
    spreading.add_argument("--neighbors", type=_count, default=10, help="of each case; default: %(default)s")

    suggest = command("suggest", "list and show the unlabelled cases most worth labelling next", keys=True)
    suggest.add_argument("run", type=Path, metavar="RUN_OR_DIR", help="a finished run, or data, which needs no labels")
    suggest.add_argument("--count", type=_count, default=50, help="default: %(default)s")
    suggest.add_argument("--out", type=Path, help="default: suggestions.csv, in RUN or else in the working folder")
    suggest.add_argument("--dataset_dir", help="if a run's data has moved")
    suggest.add_argument("--bundle", help="whose keys to use for DIR: a name or a folder")

    report = command("report", "write a copy of a run's report that is safe to pass on")
    report.add_argument("run", type=Path)
    report.add_argument("out", type=Path)

    export = command("export", "write a run as a bundle for the MONAI model zoo")
    export.add_argument("run", type=Path)
    export.add_argument("out", type=Path)
    export.add_argument("--authors", default="the authors of this model")
    export.add_argument("--data_source", help="where the training data came from, for the model card")

    for loading in (suggest, export):
        loading.add_argument(
            "--trust_code", nargs="?", const=True, default=False, type=_truth, help="build a network of your own"
        )

    upgrade = command("upgrade", "rewrite the configs of a bundle that an earlier release wrote")
    upgrade.add_argument("folder", type=Path)

    purge = command("purge", "delete the cache of decoded images and features")
    purge.add_argument("--cache_dir")
    return parser


def read_keys(words: Sequence[str]) -> dict[str, Any]:
    """--KEY VALUE pairs, read as the bundle command reads them."""
    from fire.parser import DefaultParseValue

    keys: dict[str, Any] = {}
    waiting = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            keys[name], waiting = (DefaultParseValue(value), None) if equals else (True, name)
        elif waiting:
            keys[waiting], waiting = DefaultParseValue(word), None
        else:
            raise InputError(f"'{word}' follows no --KEY. Put a value with spaces in quotes.")
    return keys


def _run(given: argparse.Namespace, keys: dict[str, Any]) -> None:
    if given.command == "init":
        from monai_dtsc.apps.scaffold import init_bundle

        init_bundle(given.name, folder := given.folder or Path(given.name))
        print(
            f"Train with: python -m monai.bundle run training --config_file {folder / 'train.json'} --dataset_dir DATA"
        )
    elif given.command == "check":
        from monai_dtsc.apps.check import check

        check(given.folder, given.bundle, given.sheet, **keys)
    elif given.command == "compare":
        from monai_dtsc.apps.study import compare

        options = {
            name: getattr(given, name)
            for name in ("bundle", "methods", "label_fractions", "seeds", "sweep", "all_labels", "metric")
        }
        compare(given.study, output_dir=given.output_dir, test=given.test, jobs=given.jobs, **options | keys)
    elif given.command == "label_spreading":
        from monai_dtsc.apps.spreading import label_spreading

        label_spreading(given.folder, given.bundle, given.output_dir, given.neighbors, keys)
    elif given.command == "suggest":
        from monai_dtsc.apps.suggest import suggest

        suggest(given.run, given.count, given.out, given.dataset_dir, given.trust_code, given.bundle, **keys)
    elif given.command == "report":
        from monai_dtsc.reports.pages import share_report

        share_report(given.run, given.out)
    elif given.command == "export":
        from monai_dtsc.apps.export import export

        export(given.run, given.out, given.authors, given.data_source, given.trust_code)
    elif given.command == "upgrade":
        from monai_dtsc.model.migrations import upgrade_folder

        upgraded = upgrade_folder(given.folder)
        print("\n".join(f"Upgraded {path}" for path in upgraded) or f"{given.folder} is up to date.")
    else:
        from monai_dtsc.cache_folder import cache_root, purge

        print(f"Freed {purge(given.cache_dir) / 2**20:.0f} MB in {cache_root(given.cache_dir)}.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["compare"] and words[1:2] and words[1].startswith("-"):
        words.insert(1, "")  # no study file, or a key's value would be taken for one
    given, rest = parser.parse_known_args(words)
    if rest and given.command not in ("check", "compare", "label_spreading", "suggest"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        with logging_to_console():
            _run(given, read_keys(rest) if rest else {})
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := own_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        return 1
    return 0
