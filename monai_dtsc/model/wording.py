"""How the log and the pages put scores into words."""

from typing import Any


def with_interval(scores: dict[str, Any], name: str) -> str:
    if scores[name] is None:
        return "undefined"
    interval = scores["intervals"].get(name)
    return f"{scores[name]:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def highlighted_classes(scores: dict[str, Any]) -> list[str]:
    """The classes whose own sensitivity and specificity head the results: those the user named, or both of two."""
    named = list(dict.fromkeys(filter(None, [scores["positive"], *scores["operating_points"]])))
    return named or (list(scores["per_class"]) if len(scores.get("confusion", ())) == 2 else [])


def labels_read(metrics: dict[str, Any]) -> str:
    """Every label that a run read, and what for."""
    counts = metrics["counts"]
    uses = {
        "labeled_train": "to train",
        "labeled_val": "to choose and calibrate the model",
        "labeled_test": "to test it",
    }
    read = {use: counts[key] for key, use in uses.items() if counts[key] and (key != "labeled_test" or metrics["test"])}
    if len(read) == 1:
        return f"The run read {counts['labeled_train']} labels in all."
    return f"The run read {sum(read.values())} labels: {', '.join(f'{count} {use}' for use, count in read.items())}."
