"""Where an encoder is published: a repository on Hugging Face, or a folder with the same files."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from monai_dtsc.errors import InputError

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True)
class Repository:
    """An encoder's files.

    Attributes:
        place: the folder, or "owner/name" on Hugging Face.
        is_folder: which of the two it is.
        revision: a branch, tag or commit on Hugging Face.
    """

    place: str
    is_folder: bool
    revision: str | None = None

    @classmethod
    def named(cls, backbone: str) -> Self | None:
        """What a backbone's name points to, if anything. A folder wins, unless the name begins with "hf-hub:"."""
        folder = os.path.expanduser(backbone.removeprefix("local-dir:"))
        if not backbone.startswith("hf-hub:") and os.path.isdir(folder):
            return cls(folder, True)
        match = _HUB_NAME.fullmatch(backbone.removeprefix("hf-hub:"))
        return cls(match["repository"], False, match["revision"]) if match and not os.path.isfile(backbone) else None

    def file(self, *names: str) -> Path:
        """The first of these files that the repository has."""
        from huggingface_hub import hf_hub_download

        errors = []
        for name in names:
            if self.is_folder:
                if (path := Path(self.place, name)).is_file():
                    return path
                continue
            try:
                return Path(hf_hub_download(self.place, name, revision=self.revision))
            except Exception as error:
                errors.append(error)
        if self.is_folder:
            raise InputError(
                f"backbone: {self.place} has no {names[0]}. Give a folder that holds an encoder's config.json and "
                "weights. To fine-tune a run, or to load a bare file, use --weights."
            )
        raise self.cannot_load(errors[0]) from errors[0]

    def config(self) -> dict[str, Any]:
        path = self.file("config.json")
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"backbone: {path} is not a model's configuration ({error}). Fetch it again.") from error

    def cannot_load(self, error: Exception) -> InputError:
        cause = " ".join(str(error).split())[:160]
        if self.is_folder:
            return InputError(f"Cannot load the encoder in {self.place} ({cause}). Fetch its files again.")
        return InputError(
            f"backbone: '{self.place}' is no folder, and cannot be loaded from Hugging Face ({cause}). Check the name, "
            "and log in with `hf auth login` if the model is gated. Without a network, copy the files of "
            f"https://huggingface.co/{self.place} to a folder, and give --backbone FOLDER."
        )
