"""Imports a whole model: gives its free dimensions symbols and typical values, and emits its Relax module."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx
import tvm
from tvm import relax

from tvm_acl_fusion.errors import InputError, ModelError, NeedsFixedShapes
from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.emitter import emit_module, needed_for
from tvm_acl_fusion.frontend.importer import INTERFACE_TYPES, Walk
from tvm_acl_fusion.frontend.primitives import any_true, concat
from tvm_acl_fusion.frontend.reader import overridable_inputs, signature, with_shapes
from tvm_acl_fusion.frontend.tensor import Tensor, in_order
from tvm_acl_fusion.graph.shape_checks import ShapeCheck, ShapeProgram
from tvm_acl_fusion.runtime.signature import Shapes, Signature, TensorSpec
from tvm_acl_fusion.schedules.ops.dims import Dim, Size, is_symbolic

_TYPICAL_SIZES = (224, 256, 320, 384, 640, 32)  # for a free dimension that is no batch; the first that fits is taken


class ImportedModel(NamedTuple):
    """`main` takes the inputs, and returns a tuple of the outputs and, if there are checks, a flag for each."""

    module: tvm.IRModule
    signature: Signature
    halves: set[relax.Var]  # the float32 variables that the model declares as float16
    shapes: ShapeProgram | None  # if it has symbolic sizes or control flow


class _Conversion:
    """One walk over the model, with a typical value for each free dimension."""

    def __init__(self, model: onnx.ModelProto, specs: Sequence[TensorSpec], typical: Mapping[object, int]) -> None:
        self.symbols: dict[object, Dim] = {}
        with sizes.entered(sizes.Region()) as self.region:
            self.inputs = {spec.name: self._input(spec, typical) for spec in specs}
            self.outputs = Walk(model).run(self.inputs)
            self.failing = next(filter(self._fails, self.region.shape_checks), None)

    def _input(self, spec: TensorSpec, typical: Mapping[object, int]) -> Tensor:
        shape: list[Size] = list(spec.shape or ())
        for axis, key in spec.free_dimensions.items():
            if key not in self.symbols:
                self.symbols[key] = self.region.symbols.new(key if isinstance(key, str) else "size", 1, typical[key])
                self.region.known.append(self.symbols[key])
            shape[axis] = self.symbols[key]
        self.region.symbols.node = f"input {spec.name!r}"
        return Tensor(sizes.checked_shape(shape), spec.dtype, origin=spec.name)

    @staticmethod
    def _fails(check: ShapeCheck) -> bool:
        return not (sizes.depends_on_data(*check.sizes) or check.holds_at_typical_size)

    @property
    def wanted(self) -> dict[object, int]:
        """The values that the model asks of some free dimensions, such as the channels."""
        asked = self.region.symbols.wanted
        return {key: asked[x] for key, size in self.symbols.items() for x in size.symbols if asked.get(x, 0) > 0}


def _defaults(specs: Sequence[TensorSpec], size: int) -> dict[object, int]:
    return {
        key: size if axis or len(spec.shape or ()) == 1 else 1
        for spec in reversed(specs)
        for axis, key in spec.free_dimensions.items()
    }


def _convert_at_typical_size(model: onnx.ModelProto, specs: Sequence[TensorSpec], given: Shapes) -> _Conversion:
    chosen: dict[object, int] = {}
    for spec, typical in zip(specs, with_shapes(specs, given), strict=True):
        sized = {key: (typical.shape or ())[axis] for axis, key in spec.free_dimensions.items()}
        chosen |= {key: size for key, size in sized.items() if isinstance(size, int)}
    if 0 in chosen.values():
        raise InputError("a typical size must be at least 1")
    convert = functools.cache(lambda *typical: _Conversion(model, specs, dict(typical)))
    first = convert(*(_defaults(specs, _TYPICAL_SIZES[0]) | chosen).items())
    for size in _TYPICAL_SIZES if first.failing else ():
        if not (attempt := convert(*(_defaults(specs, size) | first.wanted | chosen).items())).failing:
            return attempt
    if first.failing and chosen:
        raise InputError(f"the typical shapes {dict(given)} do not fit the model: {first.failing.message}")
    return first


def _with_hint(cause: NeedsFixedShapes, model: onnx.ModelProto, specs: Sequence[TensorSpec]) -> Exception:
    """Looks for fixed shapes that fit. If they are refused for the same cause, the model is at fault."""
    free, example = [spec for spec in specs if not spec.is_static], None
    for size in _TYPICAL_SIZES if all(spec.shape is not None for spec in free) else ():
        values = _defaults(specs, size)
        shapes = {spec.name: spec.shape_at(values) for spec in free}
        try:
            _Conversion(model, with_shapes(specs, shapes), {})
        except (ModelError, InputError) as error:  # a size may be past the limit, too
            if cause.may_be_invalid and str(cause) in str(error):
                return error
        else:
            example = shapes
            break
    advice = f"give the shapes of {[spec.name for spec in free]}"
    if example:
        options = " ".join(f"--shape {name}:{'x'.join(map(str, shape))}" for name, shape in example.items())
        advice += f", as in shapes={example} or {options}"
    return NeedsFixedShapes(f"the free dimensions cannot stay free, because of {cause}; {advice}")


def _output_spec(declared: TensorSpec, x: Tensor, names: Mapping[Dim, object]) -> TensorSpec:
    if x.items is not None:
        raise ModelError(f"output {declared.name!r} is a sequence, and only tensors are supported")
    if x.dtype not in INTERFACE_TYPES:
        raise ModelError(f"output {declared.name!r}: data type {x.dtype} is not supported")
    if declared.dtype not in (x.dtype, "undefined"):
        raise ModelError(
            f"the model is invalid: output {declared.name!r} is declared {declared.dtype}, but is {x.dtype}"
        )
    labels = declared.shape if declared.shape is not None and len(declared.shape) == x.rank else (None,) * x.rank
    shape = [
        next((name for name in (label, names.get(size)) if isinstance(name, str)), None) if is_symbolic(size) else size
        for size, label in zip(x.shape, labels, strict=True)
    ]
    return TensorSpec(declared.name, tuple(shape), x.dtype)


def import_model(model: onnx.ModelProto, shapes: Shapes | None = None, typical: Shapes | None = None) -> ImportedModel:
    """Raises `NeedsFixedShapes` if the dimensions that `shapes` leaves free cannot stay so."""
    declared = signature(model, shapes)
    try:
        if unranked := [spec.name for spec in declared.inputs if spec.shape is None]:
            raise NeedsFixedShapes(f"input {unranked[0]!r}, whose rank is not declared")
        done = _convert_at_typical_size(model, declared.inputs, typical or {})
    except NeedsFixedShapes as cause:
        raise _with_hint(cause, model, declared.inputs) from None
    names = {size: key for key, size in done.symbols.items()}
    values = {key: size.typical for key, size in done.symbols.items()}
    with sizes.entered(done.region):
        needed = in_order(needed_for([*done.outputs, *done.region.effects], done.region))
        checks = [step.check for step in needed if step.check]
        flags = [concat([any_true(check.is_invalid) for check in checks], 0)] if checks else []
        interface = Signature(
            tuple(
                replace(x, typical=None if x.is_static or done.failing else x.shape_at(values)) for x in declared.inputs
            ),
            tuple(_output_spec(*pair, names) for pair in zip(declared.outputs, done.outputs, strict=True)),
            tuple(f"{check.node}: {check.message}" for check in checks),
            constant_inputs=tuple(spec.name for spec in overridable_inputs(model) if spec.name not in done.inputs),
            metadata=declared.metadata,
        )
        try:
            module, halves, program = emit_module(done.region, list(done.inputs.values()), done.outputs + flags)
        except MemoryError as error:
            raise ModelError(f"the model's constants do not fit in memory: {error}") from None
    return ImportedModel(module, replace(interface, is_dynamic=program is not None), halves, program)
