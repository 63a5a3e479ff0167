"""What the pages share. A page is one file that needs no network, and users' text in it stays text."""

import base64
import html
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from monai_dtsc.errors import InputError
from monai_dtsc.model.files import read_record
from monai_dtsc.model.migrations import read_report
from monai_dtsc.model.wording import highlighted_classes, labels_read, with_interval
from monai_dtsc.storage import write_text

if TYPE_CHECKING:  # `monai-dtsc report` does without torch
    from torch import Tensor


def as_image(pixels: "Tensor") -> Image.Image:
    """From (1 or 3, rows, columns) in 8 bits."""
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())


def picture_url(pixels: "Tensor") -> str:
    as_image(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def markdown_text(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]|$~#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False)
    )


def learned_from_unlabeled(metrics: dict[str, Any]) -> bool:
    return metrics["method"] != "supervised" and not metrics["labels_alone"]


def write_page(path: Path, name: str, /, **context: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    pages = jinja2.Environment(loader=loader, autoescape=name.endswith(".html"), trim_blocks=True)
    pages.filters["md"] = markdown_text
    pages.globals.update(
        highlighted_classes=highlighted_classes,
        labels_read=labels_read,
        with_interval=with_interval,
        learned_from_unlabeled=learned_from_unlabeled,
    )
    write_text(path, pages.get_template(name).render(**context))


def share_report(run: Path, out: Path) -> None:
    read_record(run)
    if out.exists():
        raise InputError(f"{out} exists, and is never overwritten. Choose a new file.")
    write_page(out, "report.html", **read_report(run) | {"private": None})
