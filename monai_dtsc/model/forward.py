"""Running a network over many cases."""

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.handlers import from_engine
from monai.inferers import Inferer
from torch import Tensor, nn

from monai_dtsc.data import CaseDataset, OrderedLoader
from monai_dtsc.networks import AutocastInferer, FeatureTap, Output, logits_of


def collect(evaluator: SupervisedEvaluator, feature_layer: str | None) -> tuple[Output, Tensor]:
    """Run the evaluator. Returns each case's logits and features, and its "pred" after any postprocessing."""
    outputs: list[Output] = []
    processed: list[Tensor] = []
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # or a result would depend on its batch's size

    def keep_output() -> None:
        outputs.append(Output(*(part.cpu() for part in tap.read(evaluator.state.output["pred"]))))

    def keep_processed() -> None:
        pred = from_engine("pred")(evaluator.state.output)
        decollated = isinstance(evaluator.state.output, list)
        processed.append((torch.stack([logits_of(row) for row in pred]) if decollated else logits_of(pred)).cpu())

    with (
        FeatureTap(evaluator.network, feature_layer) as tap,
        exact,
        evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, keep_output),
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, keep_processed),
    ):
        evaluator.run()
    return Output(*map(torch.cat, zip(*outputs, strict=True))), torch.cat(processed)


def forward(
    network: nn.Module, dataset: CaseDataset, feature_layer: str | None, inferer: Inferer | None = None
) -> Output:
    """Over cached cases, in order, on this rank alone. The default `inferer` runs in float32."""
    device = next(network.parameters()).device
    loader = OrderedLoader(dataset, device, shared=False)
    evaluator = SupervisedEvaluator(device, loader, network, inferer=inferer or AutocastInferer(False), decollate=False)
    return collect(evaluator, feature_layer)[0]
