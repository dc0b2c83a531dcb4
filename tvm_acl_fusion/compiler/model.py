"""Compiles an ONNX model."""

import copy
import hashlib
import os
from collections.abc import Iterable, MutableSequence
from contextlib import closing
from dataclasses import replace

import onnx

from tvm_acl_fusion.compiler import linker
from tvm_acl_fusion.compiler.aliasing import owned_outputs
from tvm_acl_fusion.compiler.lock import one_at_a_time
from tvm_acl_fusion.compiler.objects import KernelCompiler
from tvm_acl_fusion.compiler.options import Options, Progress, quietly, resolve_options
from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.compiler.report import describe
from tvm_acl_fusion.compiler.targets import TargetLike
from tvm_acl_fusion.errors import ModelError, reason_of
from tvm_acl_fusion.frontend import import_model, own_precision, read_model
from tvm_acl_fusion.frontend.reader import checked_node_names, overridable_inputs, signature, with_shapes
from tvm_acl_fusion.records.record_file import RecordsPath
from tvm_acl_fusion.relay_patterns.blocks import data_of
from tvm_acl_fusion.runtime.cache import cached_model
from tvm_acl_fusion.runtime.cache_index import IndexEntry
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.signature import Shapes, Signature

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto


@one_at_a_time()
def lower_model(model: onnx.ModelProto, shapes: Shapes | None, options: Options) -> tuple[Compilation, Signature]:
    """Imports the model, and runs the passes up to its workload."""
    options.progress("Fusing operators")
    checked_node_names(options.keep_fp32, model)
    module, interface, halves, program = import_model(model, shapes, options.typical_shapes)
    # The VM checks only the first `num_input` parameters, and the runtime has checked the inputs already.
    module["main"] = module["main"].with_attr("num_input", 0)
    if options.precision:
        return Compilation(module, options, shapes=program).run(last="lower"), interface
    return Compilation(module, replace(options, precision=own_precision(model)), halves, program).run(
        last="lower"
    ), interface


def compile_model(model: onnx.ModelProto, shapes: Shapes | None, options: Options) -> CompiledModel:
    machine = options.machine
    linker.find_compiler(machine.processor.architecture)
    with closing(KernelCompiler()) as kernel_compiler:
        kernel_compiler.expect(len(model.graph.node) // 3)
        compilation, interface = lower_model(model, shapes, options)
        options.progress(f"Generating {len({kernel.name for kernel in compilation.kernels})} kernels")
        compilation.kernel_compiler = kernel_compiler
        try:
            compilation.run(first="call_kernels")
        except (RuntimeError, ValueError, TypeError) as error:
            raise ModelError(f"TVM cannot compile this model for {machine.name}: {reason_of(error)}") from error
    return CompiledModel(
        machine.requirements,
        replace(interface, owned_outputs=owned_outputs(compilation.module["main"])),
        tuple(compilation.parameters.steps),
        describe(compilation),
        compilation.library,
        [data_of(weights) for weights in compilation.parameters.weights],
    )


def _digest(model: onnx.ModelProto) -> str:
    """Hashes part by part, because protobuf cannot serialise more than 2 GB at once."""
    digest = hashlib.sha256()
    for field, value in [*model.ListFields(), *model.graph.ListFields()]:
        if field.name != "graph":
            for part in value if isinstance(value, MutableSequence) else [value]:
                data = part.SerializeToString(deterministic=True) if field.message_type else repr(part).encode()
                digest.update(f"{field.full_name} {len(data)} ".encode())
                digest.update(data)
    return digest.hexdigest()


class OnnxModel:
    """A model and its options, to compile through the disk cache."""

    def __init__(
        self, source: ModelSource, shapes: Shapes | None, options: Options, index: IndexEntry | None = None
    ) -> None:
        options.progress("Reading the model")
        source = getattr(source, "model_proto", source)  # an ONNXProgram serialises itself at each access
        self._source, self._shapes, self._options = source, dict(shapes or {}), options
        self._model: onnx.ModelProto | None = read_model(source, index.note_external_data if index else set)
        self.signature = signature(self._model, shapes)
        self.overridable = tuple(spec for spec in overridable_inputs(self._model) if spec.name not in self._shapes)
        self.is_gpu = options.machine.is_gpu
        self._digest, self._index = _digest(self._model), index

    def keep_for_later(self, in_memory: bool) -> None:
        """Lets the caller change their `ModelProto`. Unless `in_memory`, a file is read again when it is needed."""
        if isinstance(self._source, onnx.ModelProto):
            self._model = self._source = copy.deepcopy(self._source)
        elif not in_memory:
            self._model = None
            self._source = self._source if isinstance(self._source, bytes) else os.path.abspath(self._source)

    def _read(self) -> onnx.ModelProto:
        if self._model is None:
            if _digest(model := read_model(self._source)) != self._digest:
                raise ModelError(
                    f"{self._source!r} has changed since the session was made, and must be compiled for these inputs"
                )
            self._model = model
        return self._model

    def compile(self, shapes: Shapes) -> CompiledModel:
        """`shapes` fixes more dimensions, or names inputs whose initializers are to be overridden."""
        index = None if shapes or self.overridable else self._index
        options, shapes = self._options, self._shapes | dict(shapes)
        fed = [spec for spec in self.overridable if spec.name in shapes]
        inputs = with_shapes([*self.signature.inputs, *fed], shapes)
        if all(spec.is_static for spec in inputs):
            options = replace(options, typical_shapes=None)
        if options.debug:
            return compile_model(self._read(), shapes, options)
        key = repr((self._digest, inputs, options))
        compiled = cached_model(key, lambda: compile_model(self._read(), shapes, options))
        if index and not options.best_configs.is_for_other_devices:  # each session warns of that
            index.store(key)
        return compiled


def compile(
    model: ModelSource,
    target: TargetLike = "cpu",
    shapes: Shapes | None = None,
    precision: str | None = None,
    records: RecordsPath | None = None,
    *,
    host: TargetLike | None = None,
    device: int | str | None = None,
    typical_shapes: Shapes | None = None,
    keep_fp32: Iterable[str] = (),
    progress: Progress = quietly,
) -> CompiledModel:
    """Compiles an ONNX model, given as a path, as bytes or as a ModelProto.

    `shapes` fixes free dimensions, but for those that it gives as None or -1. The rest stay free, with tiles that are
    chosen for `typical_shapes`. `records` is a file that `tune` wrote.
    `precision` is fp32, fp16, fp16-fast or bf16; by default no tensor is narrower than the model declares it.
    `keep_fp32` names nodes that it does not narrow.
    `host` names the CPU beside a GPU, and `device` is the OpenCL device whose tiles the target `opencl` takes.
    `progress` is called with the name of each step.
    """
    options = resolve_options(
        target, host, device, precision, records, progress, typical_shapes=typical_shapes, keep_fp32=keep_fp32
    )
    return OnnxModel(model, shapes, options).compile({})
