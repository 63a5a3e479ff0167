"""Suggested cases on one sheet, so that they can be looked through before they are labelled."""

import math

import pandas as pd
from PIL import Image, ImageDraw
from torch import Tensor

from monai_dtsc.data import Cohort
from monai_dtsc.model.references import PREVIEW, flat_view, preview
from monai_dtsc.reports.pages import as_image

MAX_CASES = 1000
SIDE, CAPTION, GAP, PICTURES_ACROSS = 2 * PREVIEW, 16, 8, 6
SLICES = (0.25, 0.5, 0.75)  # where a volume is cut


def _views(case: Tensor) -> list[Tensor]:
    return [case] if case.ndim == 3 else [flat_view(case, int(share * case.shape[3])) for share in SLICES]


def picture_sheet(cohort: Cohort, cases: pd.DataFrame) -> Image.Image:
    """The first cases as the encoder sees them. Each has its name, and its row in the table, whose header is row 1."""
    cases = cases[:MAX_CASES]
    dataset = cohort.dataset(cases)
    views = len(_views(dataset[0]["image"]))
    columns, width, height = min(len(cases), PICTURES_ACROSS // views), views * SIDE + GAP, SIDE + CAPTION + GAP
    sheet = Image.new("RGB", (columns * width, math.ceil(len(cases) / columns) * height), "white")
    for place, name in enumerate(cases["image"]):
        left, top = place % columns * width, place // columns * height
        ImageDraw.Draw(sheet).text(
            (left, top + 3), f"row {place + 2}: {' '.join(name.split())[-26 * views :]}", "black"
        )
        for number, view in enumerate(_views(dataset[place]["image"])):
            sheet.paste(as_image(preview(view, SIDE)), (left + number * SIDE, top + CAPTION))
    return sheet
