"""Winograd's method in integers gives the direct method's sums, whatever overflows on the way."""

import itertools

import numpy as np
import pytest
import reference
from kernels import SAME, TWO_VECTORS, Bench, check_integer_conv, cpu_config

import tvm_acl_fusion as acl
from tvm_acl_fusion.schedules.algorithms.winograd_arithmetic import LONGEST_INTEGER_K, TILE_SIZES, Integers


@pytest.mark.parametrize(
    ("patch", "band", "image", "outputs", "source", "weights"),
    [
        (4, 0, (1, 3, 7, 2), 16, ("uint8", 0), ("int8", 0)),
        (4, 0, (2, 4, 8, 32), 32, ("int8", -7), ("uint8", 200)),
        (4, 4, (1, 9, 17, 34), 48, ("uint8", 131), ("int8", 0)),
        (3, 0, (1, 7, 5, 30), 16, ("int8", 127), ("int8", 90)),
        (2, 4, (1, 5, 6, 6), 16, ("uint8", 255), ("uint8", 128)),
    ],
)
def test_sizes_and_types(patch, band, image, outputs, source, weights):
    config = cpu_config(4, TWO_VECTORS, patch=patch, band=band, dot="s16")
    check_integer_conv("cpu", "winograd", image, outputs, (3, 3), config, source, weights, padding=(1, 0, 2, 1))


@pytest.mark.parametrize("where", ["haswell", "llvm"])
def test_other_cpus(where):
    check_integer_conv(where, "winograd", (1, 9, 9, 18), 16, source=("uint8", 9), padding=SAME)


@pytest.mark.parametrize("patch", TILE_SIZES)
def test_transformed_codes_fit_int16(patch):
    numbers = Integers(patch)
    for matrix in (numbers.inputs, numbers.weights):
        for rows, lowest in itertools.product(itertools.product(matrix, repeat=2), (0, -255)):
            factors = np.outer(*rows)
            assert abs(factors.sum() * (lowest + 127.5)) + np.abs(factors).sum() * 127.5 < 2**15
    assert np.abs(numbers.weights).sum(1).max() ** 2 * 255 < 2**15  # a model's weights may span twice that range


@pytest.mark.parametrize("where", ["cpu", "haswell"])
def test_the_largest_sums_and_the_largest_transforms_are_exact(where):
    numbers, depth = Integers(4), LONGEST_INTEGER_K // 2 * 2

    def extremes(matrix):
        signs = [np.outer(*rows) > 0 for rows in itertools.product(matrix, repeat=2)]
        return np.uint8(255) * np.repeat(np.array([*signs, *np.ones_like(signs[:12])])[..., None], depth, 3)

    bench = Bench()
    src, x = bench.quantized(extremes(numbers.inputs), 1, 0)
    weights, w = bench.quantized(255 - extremes(numbers.weights), 1, 255, constant=True)
    bench.graph.force_conv2d_method(bench.graph.add_op_conv2d(src, weights), "winograd")
    expected = reference.conv2d(x, w)
    assert expected.min() == -9 * depth * 255**2
    bench.check(where, np.float32(expected), config=cpu_config(4, 16, patch=4, dot="s16"), tolerance=0)


@pytest.mark.parametrize("depth", [7, LONGEST_INTEGER_K + 1])
def test_other_depths_are_refused(depth):
    with pytest.raises(acl.Error, match="an even number of input channels, at most 917"):
        check_integer_conv("cpu", "winograd", (1, 4, 4, depth), 16)
