"""The arguments of `method probe`. It has no handler, since it trains no network: see `training/probe`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from monai_dtsc.arguments import Count, Positive

PROBE = "probe"


@dataclass(frozen=True)
class ProbeRecipe:
    """Logistic regression on the principal components of frozen features, which then self-trains.

    Args:
        components: how many principal components, at most.
        rounds: of self-training. With 0, the unlabelled cases shape the components alone.
        penalty: on the squared weights, against a loss that is summed over the labelled cases.
    """

    components: Annotated[Count, Field(le=2048)] = 384
    rounds: Annotated[int, Field(ge=0, le=100)] = 3
    penalty: Positive = 0.03
