"""Running a network over many cases."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from torch import nn

from monai_dtsc import ranks
from monai_dtsc.data import CaseDataset
from monai_dtsc.networks import AutocastInferer, FeatureTap, Output

BATCH_VALUES = 2**20  # on a CPU, batches that stay in its cache are the fastest


def batch_size_for(shape: Iterable[int], device: torch.device) -> int:
    return int(np.clip(BATCH_VALUES * (1 if device.type == "cpu" else 16) // np.prod(list(shape)), 1, 64))


def make_evaluator(
    network: nn.Module, batches: Any, device: torch.device, bf16: bool = False, count: int | None = None
) -> SupervisedEvaluator:
    return SupervisedEvaluator(device, batches, network, count, inferer=AutocastInferer(bf16), decollate=False)


def collect(evaluator: SupervisedEvaluator, feature_layer: str | None) -> Output:
    """Run the evaluator, and keep each case's logits and features."""
    outputs: list[Output] = []
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # or a result would depend on its batch's size
    with FeatureTap(evaluator.network, feature_layer) as tap, exact:

        def keep() -> None:
            outputs.append(Output(*(part.cpu() for part in tap.read(evaluator.state.output["pred"]))))

        with evaluator.add_event_handler(Events.ITERATION_COMPLETED, keep):
            evaluator.run()
    return Output(*map(torch.cat, zip(*outputs, strict=True)))


def forward(
    network: nn.Module, dataset: CaseDataset, feature_layer: str | None, bf16: bool = False, shared: bool = False
) -> Output:
    """Over cached cases, in order. If `shared`, all ranks call this and each computes some of the batches."""
    device = next(network.parameters()).device
    batches = dataset.in_order(batch_size_for(dataset[0]["image"].shape[1:], device))
    mine = np.array_split(np.arange(len(batches)), ranks.world_size())[ranks.rank()] if shared else range(len(batches))
    loader = (dataset[batches[number]] for number in mine)
    output = collect(make_evaluator(network, loader, device, bf16, len(mine)), feature_layer) if len(mine) else None
    shares = [share for share in (ranks.gather_objects(output) if shared else [output]) if share is not None]
    return Output(*map(torch.cat, zip(*shares, strict=True)))
