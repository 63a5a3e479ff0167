"""`monai-dtsc check`: what training would see, without training."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image, ImageDraw

from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.console import logging_to_console
from monai_dtsc.data import Cohort
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.errors import InputError
from monai_dtsc.model.references import PREVIEW, preview
from monai_dtsc.reports.pages import as_image
from monai_dtsc.storage import atomic
from monai_dtsc.training.reading import cohort_for
from monai_dtsc.transforms import default_perturbation, make_view
from monai_dtsc.transforms.layout import SPACING_KEY, Layout

log = logging.getLogger(__name__)
CASES, VIEWS, COLUMNS, CAPTION = 18, 3, 3, 16


def contact_sheet(cohort: Cohort, perturb: Any) -> Image.Image:
    """Training cases, with the classes taking turns. Each is followed by its views."""
    cases = cohort.side("train").sample(frac=1, random_state=0)
    cases = cases.iloc[round_robin(cases["label"].to_numpy())[:CASES]].sort_values("label")
    batch = cohort.dataset(cases)[range(len(cases))]
    layout = Layout(spacing=batch.get(SPACING_KEY))
    views = [batch["image"], *(make_view(perturb, batch["image"], seed, layout) for seed in range(VIEWS))]
    width, height = (VIEWS + 1) * PREVIEW + CAPTION, PREVIEW + CAPTION + 6
    sheet = Image.new("RGB", (COLUMNS * width, -(-len(cases) // COLUMNS) * height), "white")
    for place, (image, label) in enumerate(cases[["image", "label"]].to_numpy()):
        left, top = place % COLUMNS * width, place // COLUMNS * height
        ImageDraw.Draw(sheet).text((left, top + 3), f"{label[:24] or '(unlabelled)'}: {image[-44:]}", "black")
        for number, view in enumerate(views):
            sheet.paste(as_image(preview(view[place])), (left + number * PREVIEW, top + CAPTION))
    return sheet


def _leaks(cohort: Cohort) -> str:
    if cohort.leaky:
        return "yes"
    if cohort.verified:
        return "none found"
    return (
        "cannot tell, because some cases have no patient id. "
        "Give the ids in a patient column of the table, or with patient_pattern"
    )


@logging_to_console()
def check(
    folder: str | Path, bundle: str | Path | None = None, sheet: str | Path = "contact_sheet.png", **keys: Any
) -> pd.DataFrame:
    """Log what training would see in a folder, and return the rows of its split.csv.

    Raises an `InputError` if training would refuse the data.

    Args:
        folder: as the key `dataset_dir`.
        bundle: whose keys and perturbations to use: a name or a folder.
        sheet: where to save a picture of some cases and their views.
        keys: any keys of train.json.

    Example:
        split = monai_dtsc.check("xrays", bundle="pneumonia")
    """
    config, sheet = open_bundle(bundle, {**keys, "dataset_dir": folder}), Path(sheet)
    if Path(folder).is_dir() and sheet.resolve().is_relative_to(Path(folder).resolve()):
        raise InputError(
            f"{sheet} would lie inside {folder}, which is never written to. Choose another place with --sheet."
        )
    settings = settings_of(config)
    lenient = {"skip_unreadable": True, "allow_leaks": True}  # to show everything before refusing anything
    cohort = cohort_for(settings.model_copy(update=lenient))
    log.info(cohort.summary())
    perturb = config.get("perturb") or default_perturbation()
    with atomic(sheet) as file:
        contact_sheet(cohort, perturb).save(file, "PNG")
    skipped = cohort.left_out["note"].str.startswith("skipped").sum()
    log.info(f"Unreadable or missing: {skipped}. Leaks: {_leaks(cohort)}.")
    log.info(f"Cases and their views: {sheet}")

    refusals = []
    for key, found in (("skip_unreadable", skipped), ("allow_leaks", cohort.leaky)):
        if found and not getattr(settings, key):
            try:
                cohort_for(settings.model_copy(update=lenient | {key: False}))
            except InputError as error:
                refusals.append(str(error))
    if refusals:
        raise InputError("Training would stop here. " + "\n".join(refusals))
    return cohort.table()
