"""The terms that a model takes over from the weights that its training started from."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_dtsc.networks.encoders.repository import Repository
from monai_dtsc.templates import template

APACHE = "apache-2.0"


def _on_model_card(place: Path | str) -> Any:
    """The licence in a README.md, or in that of a repository on Hugging Face."""
    from huggingface_hub import ModelCard

    try:
        card = ModelCard.load(place).data
    except Exception:  # there is no card, or no network
        return None
    return card.get("license_name") or card.get("license")


def _published_licence(given: str, backbone: str) -> str | None:
    """That of a backbone's published weights, or None if it is not stated. `given` is how the user named it."""
    import timm

    licence = None
    if backbone == "cvt13":
        licence = APACHE
    elif "/" in backbone:
        licence = _on_model_card(backbone.partition("@")[0])
    elif given == backbone and timm.is_model(backbone):
        licence = getattr(timm.models.get_pretrained_cfg(backbone), "license", None)
    elif (source := Repository.named(given)) and source.is_folder and Path(source.place, "README.md").is_file():
        licence = _on_model_card(Path(source.place, "README.md"))
    return licence.lower() if isinstance(licence, str) and re.fullmatch(r"[\w .,+()-]+", licence) else None


@dataclass(frozen=True)
class Licence:
    """The terms of a model's weights."""

    name: str  # as Hugging Face spells it, or "unknown"
    statement: str  # where the weights came from and what follows from that, in whole sentences

    @property
    def text(self) -> str:
        """The bundle's LICENSE."""
        if self.name == APACHE:
            return template("LICENSE")
        rest = "The bundle's other files are under the Apache License 2.0, which follows."
        return f"{self.statement}\n\n{rest}\n\n{template('LICENSE')}"


def licence_of(settings: dict[str, Any], backbone: str | None) -> Licence:
    """`settings` are the run's. `backbone` is its name without any path, or None for a network of the user's own."""
    unknown = "Find out their terms, and state them in LICENSE before you share this model."
    if backbone is None:
        return Licence("unknown", f"The network is its authors' own, and may hold pretrained weights. {unknown}")
    if not settings["weights"] and (not settings["pretrained"] or backbone == "small"):
        return Licence(APACHE, f"Training started from random weights. The model is under {APACHE}.")
    name = _published_licence(settings["backbone"], backbone)
    start = f"Training started from the published weights of {backbone}"
    if settings["weights"]:
        start = f"Training started from weights that its authors supplied for {backbone}"
    if name is None:
        return Licence("unknown", f"{start}, whose licence is not known. {unknown}")
    if settings["weights"] and name == APACHE:
        return Licence("unknown", f"{start}. They are under {APACHE} only if they are the published ones. {unknown}")
    statement = f"{start}. The published weights are under {name}, and so are the files in models/."
    if re.search(r"\bnc\b|non.?commercial", name):
        statement += " That licence forbids commercial use."
    return Licence(name, statement)
