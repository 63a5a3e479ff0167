"""serve.onnx: `Preprocess.compact` in ONNX's operators, then the network, then the task's activation.

The steps are written in ONNX's text form, since their sizes depend on the input in ways that tracing does not keep.
Export compares the result with `Preprocess`.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from monai_dtsc.io.scan import LUMINANCE
from monai_dtsc.model.trained import Model
from monai_dtsc.transforms.preprocess import BLACK, BRIGHTEST


class _Steps:
    """Collects the lines of a graph. Each method returns the name of its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def op(self, name: str, *inputs: str, **attributes: Any) -> str:
        result = f"step{len(self.lines)}"
        listed = ", ".join(f"{key} = {json.dumps(value)}" for key, value in attributes.items())
        self.lines.append(f"{result} = {name} {f'<{listed}>' if listed else ''} ({', '.join(inputs)})")
        return result

    def floats(self, *values: float) -> str:
        return self.op("Constant", value_floats=[float(value) for value in values])

    def ints(self, *values: int) -> str:
        return self.op("Constant", value_ints=[int(value) for value in values])

    def as_float(self, values: str) -> str:
        return self.op("Cast", values, to=1)

    def as_int(self, values: str) -> str:
        return self.op("Cast", values, to=7)

    def clip(self, values: str, low: float, high: float) -> str:
        return self.op("Min", self.op("Max", values, self.floats(low)), self.floats(high))

    def largest(self, values: str, axes: Iterable[int]) -> str:
        return self.op("ReduceMax", values, self.ints(*axes))

    def first_channels(self, values: str, count: int) -> str:
        return self.op("Slice", values, self.ints(0), self.ints(count), self.ints(1))


def takes_color(model: Model) -> bool:
    """Whether the input may be grey or in colour. Otherwise its channels are sequences, and their number is fixed."""
    has_sequences = model.description.reading.get("sequences") or model.preprocess.channel == "all"
    return model.preprocess.channels in (1, 3) and not has_sequences


def asks_if_color(model: Model) -> bool:
    """Three channels of a volume can be colours or sequences, and a model does not record which it was trained on."""
    return takes_color(model) and model.preprocess.channels == 3 and len(model.preprocess.size) == 3


def takes_spacing(model: Model) -> bool:
    return bool(model.preprocess.field_of_view) and not model.preprocess.keep_slices


def _inner_size(steps: _Steps, model: Model) -> str:
    """The size that a case is resized to, before any padding."""
    preprocess, shape = model.preprocess, steps.op("Shape", "image", start=2)
    if preprocess.keep_slices:
        size = steps.ints(*preprocess.size)
        return steps.op("Min", size, steps.op("Max", shape, steps.ints(*preprocess.size[:2], 0)))
    if not preprocess.field_of_view:
        return steps.ints(*preprocess.size)
    share = steps.op("Div", steps.op("Mul", steps.as_float(shape), "spacing"), steps.floats(*preprocess.field_of_view))
    share = steps.op("Div", share, steps.op("Max", steps.largest(share, [0]), steps.floats(1)))
    thousandths = steps.op("Round", steps.op("Mul", share, steps.floats(*(1000 * side for side in preprocess.size))))
    inner = steps.op("Round", steps.op("Div", thousandths, steps.floats(1000)))
    return steps.as_int(steps.op("Max", inner, steps.floats(1)))


def _stretched(steps: _Steps, values: str, most_values: int) -> str:
    """Each channel from its darkest value to a high percentile of the rest."""
    flat = steps.op("Reshape", values, steps.ints(0, 0, -1))
    flat = steps.op("Sub", flat, steps.op("ReduceMin", flat, steps.ints(2)))
    lit = steps.op("Greater", flat, steps.op("Mul", steps.largest(flat, [2]), steps.floats(BLACK)))
    last = steps.op(
        "Max", steps.op("Sub", steps.op("ReduceSum", steps.as_int(lit), steps.ints(2)), steps.ints(1)), steps.ints(0)
    )
    place = steps.op("Div", steps.op("Mul", last, steps.ints(round(BRIGHTEST * 10**6))), steps.ints(10**6))
    count = steps.op("Min", steps.ints(int((1 - BRIGHTEST) * most_values) + 2), steps.op("Shape", flat, start=2))
    steps.lines.append(f"brightest, unused = TopK <axis = 2> ({flat}, {count})")
    white = steps.op("GatherElements", "brightest", steps.op("Sub", last, place), axis=2)
    white = steps.op("Where", steps.op("Greater", white, steps.floats(0)), white, steps.floats(1))
    return steps.op("Reshape", steps.op("Div", flat, white), steps.op("Shape", values))


def _white(steps: _Steps, values: str, axes: range) -> str:
    """The top of the range that a colour case's values lie in."""
    white = top = steps.largest(values, axes)
    for level in map(steps.floats, (65535, 255, 1)):
        white = steps.op("Where", steps.op("LessOrEqual", top, level), level, white)
    return white


def _preprocessed(steps: _Steps, model: Model) -> str:
    preprocess, values = model.preprocess, "image"
    size, window = list(preprocess.size), preprocess.window
    ones, case_axes = [1] * len(size), range(1, len(size) + 2)
    if takes_color(model):  # grey becomes three equal colours, and transparency is dropped
        values = colors = steps.op("Expand", steps.first_channels(values, 3), steps.ints(3, *ones))
        gaps = steps.op("Abs", steps.op("Sub", colors, steps.first_channels(colors, 1)))
        in_color = steps.op("Greater", steps.largest(gaps, case_axes), steps.floats(0))
        if asks_if_color(model):
            in_color = steps.op("And", in_color, "color")
        if preprocess.channels == 1:
            weights = steps.op("Reshape", steps.floats(*LUMINANCE), steps.ints(3, *ones))
            grey = steps.op("ReduceSum", steps.op("Mul", colors, weights), steps.ints(1))
            values = steps.op("Where", in_color, grey, steps.first_channels(colors, 1))
    if window:
        values = steps.op("Sub", steps.clip(values, *window), steps.floats(window[0]))
        values = steps.op("Div", values, steps.floats(window[1] - window[0]))
    inner = _inner_size(steps, model)
    sizes = steps.op("Concat", steps.op("Shape", values, end=2), inner, axis=0)
    values = steps.op("Resize", values, '""', '""', sizes, mode="linear", antialias=1, exclude_outside=1)
    if not window:
        resized, values = values, _stretched(steps, values, math.prod(size))
        if takes_color(model) and preprocess.channels == 3:
            values = steps.op("Where", in_color, steps.op("Div", resized, _white(steps, colors, case_axes)), values)
    if preprocess.keep_slices:
        slices = steps.op("Mod", steps.ints(*range(size[2])), steps.op("Shape", values, start=4))
        values = steps.op("Gather", values, slices, axis=4)
    elif takes_spacing(model):
        spare = steps.op("Sub", steps.ints(*size), inner)
        before = steps.op("Div", spare, steps.ints(2))
        pads = steps.op("Concat", before, steps.op("Sub", spare, before), axis=0)
        values = steps.op("Pad", values, pads, '""', steps.ints(2, 3, 4))
    levels = steps.floats(65535 if window else 255)
    return steps.op("Div", steps.op("Round", steps.op("Mul", steps.clip(values, 0, 1), levels)), levels)


def serving_graph(model: Model, network: Any) -> Any:
    """The ONNX model, from `network`, which is that from a preprocessed "image" to the logits "pred"."""
    import onnx

    preprocess, classes, rule, steps = model.preprocess, model.description.classes, model.decider.rule, _Steps()
    steps.lines.append(f"network_image = Identity ({_preprocessed(steps, model)})")
    channels = "channels" if takes_color(model) else preprocess.channels
    space = "rows, columns" if len(preprocess.size) == 2 else "x, y, z"
    inputs = [f"float[batch, {channels}, {space}] image"]
    if takes_spacing(model):
        inputs.append(f"float[3] spacing = {{{', '.join(map(str, preprocess.spacing or ()))}}}")
    if asks_if_color(model):
        inputs.append("bool color")
    output, body = f"float[batch, {len(classes)}] probabilities", "\n".join(steps.lines)
    graph = onnx.parser.parse_graph(f"serve ({', '.join(inputs)}) => ({output}) {{\n{body}\n}}")

    served = onnx.compose.add_prefix(network, "network_")
    for part in ("node", "initializer", "value_info"):
        getattr(graph, part).extend(getattr(served.graph, part))
    graph.node.append(onnx.helper.make_node(model.task.activation.title(), ["network_pred"], ["probabilities"]))
    served.graph.CopyFrom(graph)
    facts = {"classes": classes, "thresholds": rule.thresholds, "weights": rule.weights}
    onnx.helper.set_model_props(served, {"task": model.task.name} | {key: json.dumps(facts[key]) for key in facts})
    return served
