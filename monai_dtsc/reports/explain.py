"""Why the model said what it said: where it looked, and the labelled cases that it finds most alike."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from monai_dtsc.data.loaders import batch_size_for
from monai_dtsc.model.references import References, flat_view, preview
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import FeatureTap, Output
from monai_dtsc.networks.tap import logits_of
from monai_dtsc.reports.occlusion import occlusion_map
from monai_dtsc.reports.pages import picture_url, write_page

SIMILAR = 4


def _overlay(case: Tensor, heat: Tensor) -> Tensor:
    colors = torch.from_numpy(matplotlib.colormaps["inferno"](heat[0].numpy())[..., :3]).permute(2, 0, 1).float()
    return torch.lerp(case.expand(3, -1, -1), colors, 0.6 * heat)


@torch.no_grad()
def explain(
    model: Model,
    references: References | None,
    case: Tensor,
    image: str,
    label: str,
    probabilities: np.ndarray,
    with_map: bool = True,
) -> dict[str, Any]:
    """Make one card of a page. A volume is shown at the slice with the most evidence.

    `probabilities` are those that were reported for the case, which may be out of fold or at another prevalence.
    """
    with FeatureTap(model.network, model.description.feature_layer) as tap:
        output = Output(*(part.cpu() for part in tap.read(model.network(case[None].to(model.device)))))
    likeliest = probabilities.argmax()

    def predict(batch: Tensor) -> np.ndarray:
        return model.probabilities(logits_of(model.network(batch.to(model.device))).cpu())[:, likeliest]

    heat = torch.zeros_like(case[:1])
    if with_map:
        heat = occlusion_map(predict, case, batch_size_for(case.shape[1:], model.device))
    depth = None
    if case.ndim == 4:
        depth = int(heat.sum((0, 1, 2)).argmax()) if heat.any() else case.shape[3] // 2
    flat = flat_view(case, depth)
    card: dict[str, Any] = {
        "image": image,
        "label": label,
        "said": model.description.classes[likeliest],
        "probability": float(probabilities[likeliest]),
        "picture": picture_url(preview(flat)),
        "heat": picture_url(preview(_overlay(flat, flat_view(heat, depth)))) if with_map else None,
        "slice": depth,
        "similar": [],
    }
    if references:
        cosines, places = references.nearest(output.features, SIMILAR + 1)
        card["similar"] = [
            {
                "image": references.images[k],
                "label": references.labels[k],
                "cosine": cosine,
                "picture": picture_url(references.previews[k]),
            }
            for cosine, k in zip(cosines[0].tolist(), places[0].tolist(), strict=True)
            if references.images[k] != image or cosine < 0.9999
        ][:SIMILAR]
    return card


def write_explanations(path: Path, model: Model, dataset: Any, table: pd.DataFrame) -> None:
    references = References.load(model.folder)
    columns = [f"p_{name}" for name in model.description.classes]
    cards = [
        explain(model, references, dataset[index]["image"], row["image"], row["label"], row[columns].to_numpy(float))
        for index, row in table.iterrows()
    ]
    write_page(path, "explanations.html", cards=cards, has_references=references is not None, about=model.description)
