"""Compiles the variants of an ONNX model that a session turns out to need, and keeps the latest of them loaded."""

import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tvm_acl_fusion.errors import InputError, ModelError, NeedsFixedShapes
from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.executor import ordered_feeds
from tvm_acl_fusion.runtime.loaded import LoadedModel
from tvm_acl_fusion.runtime.signature import TensorSpec
from tvm_acl_fusion.runtime.threads import caller

if TYPE_CHECKING:
    from tvm_acl_fusion.compiler.model import OnnxModel

VARIANTS_KEPT = 8

log = logging.getLogger("tvm_acl_fusion")


class Variants:
    """A variant takes some initializers as inputs, or has fixed sizes in place of the free dimensions, or both."""

    def __init__(
        self,
        read: Callable[[], "OnnxModel"],
        overridable: Iterable[TensorSpec],
        load: Callable[[CompiledModel, Iterable[LoadedModel]], LoadedModel],
    ) -> None:
        self._read, self._load = read, load
        self.overridable = {spec.name: spec for spec in overridable}
        self._loaded: OrderedDict[object, LoadedModel] = OrderedDict()
        self._main: list[LoadedModel] = []
        self._must_be_fixed: set[tuple[str, ...]] = set()  # by the initializers that are fed
        self._compiling, self._has_logged = threading.Lock(), False

    @cached_property
    def _source(self) -> "OnnxModel":
        return self._read()

    def load_main(self, compiled: CompiledModel) -> LoadedModel:
        """Loads the model with free dimensions, with which the variants share their packed weights."""
        self._main = [self._load(compiled, [])]
        return self._main[0]

    def log_once(self, cause: InputError) -> None:
        if not self._has_logged:
            log.warning("Compiling for each new set of input shapes: %s", cause)
        self._has_logged = True

    def compile_with_free_dimensions(self, fed: tuple[str, ...] = ()) -> CompiledModel | None:
        if fed not in self._must_be_fixed:
            try:
                return self._source.compile({name: [None] * len(self.overridable[name].shape or ()) for name in fed})
            except NeedsFixedShapes as cause:
                self.log_once(cause)
                self._must_be_fixed.add(fed)
        return None

    def fed_initializers(self, feeds: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(sorted(self.overridable.keys() & feeds)) if isinstance(feeds, Mapping) else ()

    def for_feeds(self, feeds: Mapping[str, Any], is_fixed: bool = False) -> LoadedModel:
        fed = self.fed_initializers(feeds)
        has_ranks = all(self.overridable[name].shape is not None for name in fed)
        may_be_free = not is_fixed and has_ranks and fed not in self._must_be_fixed
        if may_be_free and (model := self._get(fed, lambda: self.compile_with_free_dimensions(fed))):
            return model
        signature = self._source.signature
        pairs = ordered_feeds(
            replace(signature, inputs=(*signature.inputs, *map(self.overridable.__getitem__, fed))), feeds
        )
        shapes = {spec.name: tuple(tensors.as_input(spec, given).shape) for spec, given in pairs}
        try:
            model = self._get(tuple(shapes.items()), lambda: self._source.compile(shapes))
        except ModelError as error:
            raise InputError(f"for the shapes {shapes}: {error}") from None
        assert model
        return model

    def _get(self, key: object, compile: Callable[[], CompiledModel | None]) -> LoadedModel | None:
        model = self._loaded.get(key)
        if model is None:  # only new variants wait for the compiler
            with caller(), self._compiling:
                if (model := self._loaded.get(key)) is None and (compiled := compile()):
                    model = self._loaded[key] = self._load(compiled, [*self._main, *self._loaded.copy().values()])
                if len(self._loaded) > VARIANTS_KEPT:
                    self._loaded.popitem(last=False)
        with contextlib.suppress(KeyError):  # another thread may just have dropped it
            self._loaded.move_to_end(key)
        return model
