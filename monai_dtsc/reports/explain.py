"""Why the model said what it said: where it looked, and the labelled cases that it finds most alike."""

from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.model.references import References, flat_view, preview
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import FeatureTap, Output
from monai_dtsc.reports.pages import picture_url, write_page

SIMILAR = 4


def grad_cam(network: nn.Module, case: Tensor, feature_layer: str | None) -> tuple[Output, Tensor | None]:
    """The case's output, and the evidence for its likeliest class: (1, *space), from 0 to 1.

    The map is taken at the last layer that still has a grid. A network with none, such as a ViT, gives None.
    """
    maps: list[Tensor] = []
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)]

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim >= 4 and output.shape[2:].numel() > 1 and output.requires_grad:
            maps[:] = [output]

    hooks = [module.register_forward_hook(keep) for module in network.modules()]
    try:
        with torch.enable_grad(), FeatureTap(network, feature_layer) as tap:
            output = tap.read(network(case[None].clone().requires_grad_()))
            slope = (
                torch.autograd.grad(output.logits.max(), maps, allow_unused=True)[0] if len(convolutions) > 1 else None
            )
    finally:
        for hook in hooks:
            hook.remove()
    output = Output(*(part.detach().cpu() for part in output))
    if slope is None:
        return output, None
    heat = (slope.mean(tuple(range(2, slope.ndim)), keepdim=True) * maps[0].detach()).sum(dim=1).relu()
    heat = heat.movedim(0, -1) if heat.ndim == case.ndim - 1 else heat[0]  # slices were run as a batch
    heat = F.interpolate(heat[None, None], case.shape[1:], mode="bilinear" if case.ndim == 3 else "trilinear")[0].cpu()
    return output, heat / heat.max().clamp(min=1e-12)


def _overlay(case: Tensor, heat: Tensor) -> Tensor:
    colors = torch.from_numpy(matplotlib.colormaps["inferno"](heat[0].numpy())[..., :3]).permute(2, 0, 1).float()
    return torch.lerp(case.expand(3, -1, -1), colors, 0.6 * heat)


def explain(model: Model, references: References | None, case: Tensor, image: str, label: str) -> dict[str, Any]:
    """One card of a page. A volume is shown at the slice with the most evidence."""
    output, heat = grad_cam(model.network, case.to(model.device), model.description.feature_layer)
    depth = int(heat.sum((0, 1, 2)).argmax()) if heat is not None and case.ndim == 4 else None
    flat, probabilities = flat_view(case, depth), model.probabilities(output.logits)[0]
    card: dict[str, Any] = {
        "image": image,
        "label": label,
        "picture": picture_url(preview(flat)),
        "slice": depth,
        "similar": [],
    }
    card |= {"said": model.description.classes[probabilities.argmax()], "probability": float(probabilities.max())}
    card["heat"] = None if heat is None else picture_url(preview(_overlay(flat, flat_view(heat, depth))))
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
    cards = [
        explain(model, references, dataset[index]["image"], row["image"], row["label"])
        for index, row in table.iterrows()
    ]
    write_page(path, "explanations.html", cards=cards, has_references=references is not None, about=model.description)
