"""Compares a narrow precision, or a quantised file, with the float32 model over the user's inputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from tvm_acl_fusion.accuracy import blame
from tvm_acl_fusion.accuracy.layers import Layers
from tvm_acl_fusion.accuracy.quantize import preprocessed, read_float_model
from tvm_acl_fusion.accuracy.samples import Feeds, read_samples
from tvm_acl_fusion.api.session import InferenceSession
from tvm_acl_fusion.compiler.options import Progress, quietly
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.frontend.reader import read_model, signature
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled

# The ranking takes a run for each layer and input, so it uses only the worst inputs. One large input is sample enough.
_RANKING_INPUTS, _LARGE_INPUT = 2, 100_000


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    top1: float | None  # the share of rows whose largest element is the same, for an output of scores
    cosine: float
    snr_db: float
    worst_snr_db: float  # of one input
    other_shapes: int  # the inputs for which the shapes differ, which the other figures leave out


@dataclass(frozen=True)
class LayerError:
    name: str
    operator: str
    snr_db: float  # of the model's outputs, when this layer alone rounds its weights and result
    share: float  # of the noise that all layers add


@dataclass(frozen=True)
class Comparison:
    inputs: int
    outputs: tuple[OutputAccuracy, ...]
    layers: tuple[LayerError, ...]  # the worst first


def _decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


class _Sums:
    """The running sums over the pairs of one output."""

    def __init__(self) -> None:
        self.signal = self.energy = self.product = self.noise = self.worst = 0.0
        self.rows = self.agreeing = self.other_shapes = 0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Returns this pair's noise over its signal, which is 1 where their shapes differ."""
        if actual.shape != expected.shape:
            self.other_shapes += 1
            return 1
        is_shared = ~np.isfinite(expected) & ((actual == expected) | (np.isnan(actual) & np.isnan(expected)))
        x, y = (np.where(is_shared, 0, z).astype(np.float64).ravel() for z in (actual, expected))
        with np.errstate(all="ignore"):
            signal, noise = float(y @ y), float(np.nan_to_num((x - y) @ (x - y), nan=np.inf, posinf=np.inf))
            self.energy, self.product = self.energy + float(x @ x), self.product + float(x @ y)
        self.signal, self.noise = self.signal + signal, self.noise + noise
        self.worst = max(self.worst, ratio := self._ratio(noise, signal))
        axis = 1 if expected.ndim > 3 else -1  # the classes of an image's pixels, or of a row
        if expected.dtype.kind == "f" and expected.ndim and expected.size and expected.shape[axis] > 1:
            agrees = (actual.argmax(axis) == expected.argmax(axis)) & ~np.isnan(actual).any(axis)
            self.rows, self.agreeing = self.rows + agrees.size, self.agreeing + int(agrees.sum())
        return ratio

    @staticmethod
    def _ratio(noise: float, signal: float) -> float:
        return noise / signal if 0 < signal < math.inf else math.inf if noise else 0

    @property
    def relative_noise(self) -> float:
        return self._ratio(self.noise, self.signal)

    def accuracy(self, name: str) -> OutputAccuracy:
        lengths = math.sqrt(self.signal * self.energy)
        cosine = self.product / lengths if 0 < lengths < math.inf else float(not self.noise)
        top1, snr = self.agreeing / self.rows if self.rows else None, _decibels(self.relative_noise)
        return OutputAccuracy(name, top1, cosine, snr, _decibels(self.worst), self.other_shapes)


def _rank(
    model: onnx.ModelProto,
    roundings: dict[str, blame.Roundings],
    samples: list[Feeds],
    outputs: list[str],
    progress: Progress,
) -> tuple[LayerError, ...]:
    noises, layers = dict[str, float](), Layers(model)
    for name, pairs in blame.outputs_by_layer(model, roundings, samples, outputs) if roundings else ():
        progress(f"Ranking the layers: {len(noises)} of {len(roundings)}")
        noises[name] = sum(_Sums().add(*pair) for pair in pairs) / len(pairs)
    weights = {name: min(noise, 1e30) for name, noise in noises.items()}  # an overflow takes the whole share
    total = sum(weights.values()) or 1
    ranked = sorted(noises, key=lambda name: -noises[name])
    return tuple(LayerError(x, layers.operator(x), _decibels(noises[x]), weights[x] / total) for x in ranked)


def _check_interfaces(model: onnx.ModelProto, other: onnx.ModelProto) -> None:
    own, theirs = ([[x.name for x in side] for side in (s.inputs, s.outputs)] for s in map(signature, (model, other)))
    if [*map(set, own)] != [*map(set, theirs)]:
        raise InputError(f"the two models must have the same inputs and outputs, and have {own} and {theirs}")


def compare(
    model: Any,
    inputs: Any,
    quantized: Any = None,
    *,
    precision: str | None = None,
    keep_fp32: Iterable[str] = (),
    target: Any = "cpu",
    device: int | str | None = None,
    threads: int | None = None,
    rank_layers: bool = True,
    progress: Progress = quietly,
) -> Comparison:
    """Compares the model in `precision`, or its `quantized` file, with the model in fp32.

    `inputs` takes the forms that the calibration of `quantize` does.
    """
    if (quantized is None) == (precision is None):
        raise InputError("give either a quantised model or a precision to compare with fp32")
    if quantized is not None and keep_fp32:
        raise InputError("keep_fp32 goes with a precision here; for a quantised model, give it to `quantize`")
    if isinstance(quantized, CompiledModel) or is_compiled(quantized):
        raise InputError("this needs the quantised ONNX model, which a compiled file does not hold")
    source = read_float_model(model)
    other = source if quantized is None else read_model(quantized)
    _check_interfaces(source, other)
    samples = read_samples(inputs, signature(source).inputs)
    feeds: Feeds | None = next(samples)  # so that wrong inputs are refused at once
    session = partial(InferenceSession, target=target, device=device, threads=threads, progress=progress)
    exact, narrow = session(source, precision="fp32"), session(other, precision=precision, keep_fp32=keep_fp32)
    sums = {spec.name: _Sums() for spec in exact.get_outputs()}
    count, worst = 0, list[tuple[float, Feeds]]()
    while feeds is not None:
        progress(f"Comparing: {count} inputs")
        triples = zip(sums.values(), narrow.run(list(sums), feeds), exact.run(list(sums), feeds), strict=True)
        noise = sum(own.add(actual, expected) for own, actual, expected in triples)
        worst = sorted([*worst, (noise, feeds)], key=lambda pair: -pair[0])[:_RANKING_INPUTS]
        count, feeds = count + 1, next(samples, None)
    layers: tuple[LayerError, ...] = ()
    if rank_layers:
        if quantized is None:
            roundings = blame.of_precision(source, narrow.loaded(worst[0][1]).plan)
        else:  # the quantiser may or may not have been given the preprocessed model
            forms = [(form, blame.of_quantized(form, other)) for form in (source, preprocessed(source))]
            source, roundings = max(
                forms, key=lambda x: sum(len(y.weights) + len(y.activations) for y in x[1].values())
            )
        is_large = sum(x.size for x in worst[0][1].values()) > _LARGE_INPUT
        layers = _rank(
            source, roundings, [feeds for _, feeds in worst[: 1 if is_large else None]], list(sums), progress
        )
    return Comparison(count, tuple(own.accuracy(name) for name, own in sums.items()), layers)
