"""Gets a session's compiled model from an ONNX one: from the cache's index if possible, or else from the compiler."""

import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tvm_acl_fusion.api.variants import Variants
from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.runtime.cache_index import IndexEntry
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.loaded import LoadedModel
from tvm_acl_fusion.runtime.signature import Shapes, Signature

if TYPE_CHECKING:
    from tvm_acl_fusion.compiler.model import OnnxModel


class Settings(NamedTuple):
    """The arguments of a session that shape its compiled model."""

    target: Any
    host: Any
    device: int | str | None
    records: Any
    precision: str | None
    shapes: Shapes | None
    typical_shapes: Shapes | None
    keep_fp32: tuple[str, ...]


class Opened(NamedTuple):
    main: CompiledModel | None  # None if the free dimensions cannot stay free
    variants: Variants | None
    signature: Signature
    is_gpu: bool


def _read(model: Any, settings: Settings, progress: Callable[[str], object], index: IndexEntry | None) -> "OnnxModel":
    # Only now, because these import onnx and TVM's compiler, which takes a second.
    from tvm_acl_fusion.compiler.model import OnnxModel
    from tvm_acl_fusion.compiler.options import resolve_options

    target, host, device, records, precision, shapes, typical_shapes, keep_fp32 = settings
    options = resolve_options(target, host, device, precision, records, progress, None, typical_shapes, keep_fp32)
    return OnnxModel(model, shapes, options, index)


def _absolute(source: Any) -> Any:
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) else source


def open_onnx_model(
    model: Any, settings: Settings, load: Callable[..., LoadedModel], progress: Callable[[str], object]
) -> Opened:
    index = IndexEntry.of(model, *settings)
    if index and (main := index.look_up()):
        path, later = _absolute(model), copy.deepcopy(settings._replace(records=_absolute(settings.records)))

        def read_later() -> "OnnxModel":
            if not index.is_unchanged():
                raise ModelError(
                    f"{path!r} has changed since the session was made, and must be compiled for these inputs"
                )
            return _read(path, later, progress, None)

        is_static = all(spec.is_static for spec in main.signature.inputs)
        return Opened(
            main, None if is_static else Variants(read_later, (), load), main.signature, main.requirements.opencl
        )

    source = _read(model, settings, progress, index)
    variants = Variants(lambda: source, source.overridable, load)
    main = variants.compile_with_free_dimensions()
    if not source.overridable and all(spec.is_static for spec in source.signature.inputs):
        # Without variants, the ONNX model is freed before the weights are packed.
        return Opened(main, None, source.signature, source.is_gpu)
    source.keep_for_later(in_memory=main is None)
    return Opened(main, variants, source.signature, source.is_gpu)
