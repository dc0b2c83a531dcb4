"""Compares our outputs with ONNX Runtime's, and on a mismatch with those of a float64 run."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.frontend import read_model
from tvm_acl_fusion.validation.float64 import run_in_float64
from tvm_acl_fusion.validation.oracle import Arrays, Oracle, error_of, limits
from tvm_acl_fusion.validation.unsigned import with_unsigned_weights


@dataclass(frozen=True)
class Verdict:
    """Holds one output's error, relative to its largest value, against the oracle that decided."""

    oracle: str
    error: float
    limit: float
    note: str = ""

    @property
    def matches(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        verb = "matches" if self.matches else "DIFFERS from"
        text = f"{verb} {self.oracle}: error {self.error:.1e} of the largest output (limit {self.limit:.1e})"
        return f"{text}; {self.note}" if self.note else text


class Reference:
    """Computes the expected values of the outputs `names` for one set of inputs."""

    def __init__(
        self, source: onnx.ModelProto | os.PathLike[str], precision: str, feeds: Arrays, names: Sequence[str]
    ) -> None:
        unsigned = with_unsigned_weights(model := read_model(source))
        self._expected = Oracle(unsigned or source).run(names, feeds)
        self._model, self._feeds = unsigned or model, feeds
        self._limits = limits(self._model, precision, feeds, self._expected)

    def compare(self, results: Arrays) -> dict[str, Verdict]:
        """Returns a verdict for each output. Both oracles have the same limit."""
        return {name: self._verdict(name, results[name]) for name in self._expected}

    def _verdict(self, name: str, actual: np.ndarray) -> Verdict:
        expected, limit = self._expected[name], self._limits[name]
        first = Verdict("ONNX Runtime", error_of(actual, expected), limit)
        if first.matches or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return first
        if isinstance(outputs := self._float64_outputs, ModelError):
            return Verdict(first.oracle, first.error, limit, str(outputs))
        with np.errstate(over="ignore"):
            precise = outputs[name].astype(expected.dtype)
        note = f"ONNX Runtime's own error against it is {error_of(expected, precise):.1e}"
        return Verdict("a float64 run", error_of(actual, precise), limit, note)

    @functools.cached_property
    def _float64_outputs(self) -> Arrays | ModelError:
        try:
            return run_in_float64(self._model, list(self._expected), self._feeds)
        except ModelError as error:
            return error
