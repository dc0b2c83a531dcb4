"""Seeded random attributes for the operators that slide, resample or pad.

Set SWEEP_SEEDS for a longer run.
"""

import os

import numpy as np
import onnx
import pytest
from frontend.onnx_models import assert_same, build, noise, run
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator
from oracle import oracle

SEEDS = int(os.environ.get("SWEEP_SEEDS", 6))


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def one_of(self, *options):
        return options[self.number(0, len(options) - 1)]

    def window(self):
        """Spatial sizes, the attributes of a window, and its extents."""
        rank = self.one_of(1, 2, 2, 2, 3)
        kernel, dilations = self.numbers(rank, 1, 4), self.numbers(rank, 1, self.one_of(1, 3))
        extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        attributes = {"kernel_shape": kernel, "dilations": dilations, "strides": self.numbers(rank, 1, 3)}
        attributes["auto_pad"] = self.one_of("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if attributes["auto_pad"] == "NOTSET":
            attributes["pads"] = [self.number(0, k - 1) for k in kernel * 2]
        return [extent + self.number(0, 7) for extent in extents], attributes, extents


def explicit(attributes, sizes, extents):
    """`auto_pad` spelled out by the specification's formulas, from which ONNX Runtime departs."""
    mode = attributes["auto_pad"]
    if mode == "NOTSET":
        return attributes
    totals = [
        0 if mode == "VALID" else max((-(-size // stride) - 1) * stride + extent - size, 0)
        for size, stride, extent in zip(sizes, attributes["strides"], extents, strict=True)
    ]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = small + large if mode == "SAME_UPPER" else large + small
    return {name: value for name, value in attributes.items() if name not in ("auto_pad", "ceil_mode")} | {"pads": pads}


def single(op_type, x, constants, attributes, outputs=("y",)):
    names = ["" if value is None else name for name, value in constants.items()]
    given = {name: value for name, value in constants.items() if value is not None}
    return build([make_node(op_type, ["x", *names], outputs, **attributes)], {"x": x}, given, outputs)


def conv(draw):
    sizes, attributes, extents = draw.window()
    groups, inputs, outputs = draw.one_of(1, 1, 2, 5), draw.one_of(1, 3, 8), draw.one_of(1, 2, 9)
    attributes["group"] = groups
    if "pads" in attributes and draw.number(0, 1):
        attributes["pads"] = draw.numbers(2 * len(sizes), 0, 5)
    x = noise(draw.number(1, 2), groups * inputs, *sizes)
    constants = {"w": noise(groups * outputs, inputs, *attributes["kernel_shape"], seed=1)}
    constants["b"] = draw.one_of(None, noise(groups * outputs))
    expected = oracle(single("Conv", x, constants, explicit(attributes, sizes, extents)), {"x": x})
    return single("Conv", x, constants, attributes), x, expected


def conv_transpose(draw):
    _, attributes, extents = draw.window()
    sizes, strides = draw.numbers(len(extents), 4, 6), attributes["strides"]
    groups, inputs, outputs = draw.one_of(1, 1, 2, 3), draw.one_of(1, 3, 8), draw.one_of(1, 2, 9)
    attributes["group"] = groups
    if attributes["auto_pad"].startswith("SAME"):
        # With a stride past the window, ONNX Runtime's output is smaller than the specification's.
        attributes["strides"] = list(map(min, strides, extents))
    elif draw.number(0, 2):
        attributes["output_padding"] = [draw.number(0, stride - 1) for stride in strides]
    else:
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            (size - 1) * stride + extent + draw.number(-min(3, extent - 1), stride - 1)
            for size, stride, extent in zip(sizes, strides, extents, strict=True)
        ]
    x = noise(draw.number(1, 2), groups * inputs, *sizes)
    constants = {"w": noise(groups * inputs, outputs, *attributes["kernel_shape"], seed=1)}
    model = single("ConvTranspose", x, constants | {"b": draw.one_of(None, noise(groups * outputs))}, attributes)
    return model, x, oracle(model, {"x": x})


def pool(op_type, draw):
    sizes, attributes, extents = draw.window()
    attributes["ceil_mode"] = draw.number(0, 1)
    outputs = ("y",)
    if op_type == "AveragePool":
        is_disputed = attributes["ceil_mode"] and max(attributes["dilations"]) > 1
        attributes["count_include_pad"] = 0 if is_disputed else draw.number(0, 1)
    elif op_type == "LpPool":
        attributes["p"] = draw.number(1, 3)
    elif not draw.number(0, 3):
        attributes["storage_order"], outputs = draw.number(0, 1), ("y", "indices")
    spelled_out = explicit(attributes, sizes, extents)
    if any(pad >= k for pad, k in zip(spelled_out["pads"], attributes["kernel_shape"] * 2, strict=True)):
        return pool(op_type, draw)  # ONNX Runtime refuses such padding.
    x = noise(draw.number(1, 2), draw.one_of(1, 3, 20), *sizes)
    expected = oracle(single(op_type, x, {}, spelled_out, outputs), {"x": x})
    return single(op_type, x, {}, attributes, outputs), x, expected


def resize(draw):
    x = noise(draw.number(1, 2), draw.one_of(1, 3, 20), *draw.numbers(2, 2, 9))
    mode = draw.one_of("nearest", "nearest", "linear", "linear", "cubic")
    coordinates = draw.one_of(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": draw.one_of([2, 3], [3, 2])}
    if mode == "nearest":
        attributes["nearest_mode"] = draw.one_of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= {"antialias": draw.one_of(0, 0, 1), "exclude_outside": draw.number(0, int(mode == "cubic"))}
        attributes["cubic_coeff_a"] = draw.one_of(-0.75, -0.5)
    constants = {"roi": None, "scales": None, "sizes": None}
    if coordinates == "tf_crop_and_resize":
        constants["roi"] = (draw.rng.uniform(-0.2, 0.4, 4) + np.array([0, 0, 0.8, 0.8])).astype("float32")
        attributes["extrapolation_value"] = 2.5
    if coordinates != "tf_crop_and_resize" and draw.number(0, 1):
        constants["scales"] = [draw.one_of(0.5, 0.625, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0) for _ in range(2)]
    else:
        constants["sizes"] = draw.numbers(2, 3, 14)
        attributes["keep_aspect_ratio_policy"] = draw.one_of("stretch", "stretch", "not_larger", "not_smaller")
    model = single("Resize", x, constants, attributes)
    return model, x, oracle(model, {"x": x})


def pad(draw):
    x = noise(*draw.numbers(draw.number(1, 5), 4, 6))
    mode = draw.one_of("constant", "reflect", "edge", "wrap")
    axes = draw.one_of(None, [int(axis) - x.ndim * draw.number(0, 1) for axis in draw.rng.permutation(x.ndim)[:2]])
    count = 2 * (len(axes) if axes else x.ndim)
    pads = draw.one_of(draw.numbers(count, 0, 3), draw.numbers(count, -1, 1))
    model = single("Pad", x, {"pads": pads, "value": draw.one_of(None, 0.0, -1.5), "axes": axes}, {"mode": mode})
    return model, x, oracle(model, {"x": x})


KINDS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": lambda draw: pool("MaxPool", draw),
    "AveragePool": lambda draw: pool("AveragePool", draw),
    "LpPool": lambda draw: pool("LpPool", draw),
    "Resize": resize,
    "Pad": pad,
}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", KINDS)
def test_random_attributes(kind, seed):
    model, x, expected = KINDS[kind](Draw([seed, *kind.encode()]))
    print(onnx.printer.to_text(model.graph.node[0]), x.shape)
    results = run(model, {"x": x}, "opencl" if seed % 6 == 5 else "cpu")  # PoCL takes longer to build.
    try:
        assert_same(results, expected)
    except AssertionError:
        if kind != "Resize":
            raise
        # ONNX Runtime rounds coordinates to float32, which tips ties, so ONNX's evaluator has the last word.
        assert_same(results, ReferenceEvaluator(model).run(None, {"x": x}))
