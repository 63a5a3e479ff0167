"""Choosing evenly over classes or patients."""

import numpy as np
import pandas as pd


def round_robin(keys: np.ndarray) -> np.ndarray:
    """All places, ordered so that each key comes once before any comes again. Within a turn the order is kept."""
    return np.argsort(pd.Series(keys).groupby(keys).cumcount().to_numpy(), kind="stable")
