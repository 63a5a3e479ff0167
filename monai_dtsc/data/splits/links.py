"""Links between cases, and the groups that they make."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def components(count: int, links: np.ndarray) -> np.ndarray:
    """Return the number of each case's group, given pairs of cases that belong together: (links, 2)."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return connected_components(graph, directed=False)[1]


def links_by(values: pd.Series) -> np.ndarray:
    """Link each case with the first one that has its value: (links, 2). The value "" links nothing."""
    _, firsts, codes = np.unique(pd.factorize(values)[0], return_index=True, return_inverse=True)
    return np.stack([np.arange(len(values)), firsts[codes]], axis=1)[(values != "").to_numpy()]


def swallows_classes(groups: np.ndarray, labels: pd.Series) -> bool:
    """Whether most labelled cases lie in a group that is most of their class. Such groups are not patients."""
    labeled = pd.DataFrame({"group": groups, "label": labels.fillna("").to_numpy()}).query("label != ''")
    together = labeled.groupby(["label", "group"])["group"].transform("size")
    return ((together > 0.6 * labeled.groupby("label")["group"].transform("size")) & (together > 1)).mean() >= 0.5
