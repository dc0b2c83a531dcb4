"""The whole compiler as a Relax pipeline, for modules from any front end."""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.compiler.parameters import PackedParameters
from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.compiler.targets import TargetLike, resolve
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.graph.shape_checks import ShapeProgram
from tvm_acl_fusion.graph.workload import Stage, Workload
from tvm_acl_fusion.records.record_file import RecordsPath
from tvm_acl_fusion.relay_patterns.blocks import Expr, relax_functions
from tvm_acl_fusion.runtime.threads import caller, thread_count
from tvm_acl_fusion.schedules.ops.dims import new_symbol

tvm_ffi.register_error("InputError", InputError)  # or a pass would raise it as a RuntimeError


class _FoldedWeights(PackedParameters):
    """Packs the weights now, on this machine's CPU, so that the user's function keeps its signature."""

    def plain(self, weights: Expr) -> Expr:
        return weights

    def packed(self, workload: Workload) -> dict[str, Expr]:
        units, here = workload.stage(Stage.PREPARE), resolve("cpu")
        if not units:
            return {}
        library = codegen.build_functions(codegen.generate_all([unit.kernel for unit in units], here), here)
        caller().use_threads(thread_count(None))
        constants = {}
        for unit in units:
            info = unit.kernel.epilogue.outputs[0]
            result = tvm.runtime.empty(info.buffer_shape, info.buffer_dtype)
            with caller():  # on our pool, because TVM's would pin this thread
                weights = [workload.graph.buffers[name].value.value for name in unit.inputs]
                library[unit.kernel.name](*unit.scalars, *weights, result)
            constants[unit.outputs[0]] = relax.const(result)
        return constants


def _with_our_symbols(module: tvm.IRModule, typical: Mapping[str, int]) -> tuple[tvm.IRModule, ShapeProgram | None]:
    """Replaces the symbolic dimensions of each function's parameters by symbols with a typical value."""
    module, count = module.clone(), 0
    unknown = set(typical)
    for name, function in relax_functions(module):
        symbols: dict[tirx.Var, Expr] = {}
        for parameter in function.params:
            sizes = getattr(getattr(parameter.ty, "shape", None), "values", ())
            for axis, size in enumerate(sizes):
                if isinstance(size, ir.Var) and size not in symbols and size not in set(function.params):
                    guess = typical.get(size.name, 224 if axis or len(sizes) == 1 else 1)
                    unknown.discard(size.name)
                    symbols[size], count = new_symbol(f"size{count}", 0, guess).value, count + 1
        if symbols:
            module[name] = function.bind_symbolic_vars(symbols)
    if unknown:
        raise InputError(f"typical_sizes names {sorted(unknown)}, which no parameter has as a symbolic dimension")
    return module, ShapeProgram() if count else None


def pipeline(
    target: TargetLike = "cpu",
    records: RecordsPath | None = None,
    *,
    precision: str | None = None,
    host: TargetLike | None = None,
    device: int | str | None = None,
    typical_sizes: Mapping[str, int] | None = None,
) -> tvm.transform.Pass:
    """For `tvm.compile(module, target, relax_pipeline=pipeline(target))`.

    `typical_sizes` gives symbolic dimensions, by name, the values for which tiles are chosen.
    """
    options = resolve_options(target, host, device, precision, records)
    machine = options.machine

    @tvm.transform.module_pass(opt_level=0, name="AclFusion")
    def run(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        module = relax.transform.CanonicalizeBindings()(relax.transform.ConvertToDataflow(min_size=1)(module))
        module, shapes = _with_our_symbols(module, typical_sizes or {})
        compilation = Compilation(module, options, None, shapes, _FoldedWeights()).run(last="plan_memory")
        # All code is built here and attached, because the caller's target may lack LLVM options that it needs.
        module, fallbacks = codegen.split_off_functions(compilation.module)
        kernels = [unit.kernel for workload in compilation.regions for unit in workload.stage(Stage.RUN)]
        functions = codegen.generate_all(kernels, machine)
        functions.update(fallbacks)
        built = [codegen.build_functions(functions, machine)] if functions.functions else []
        return module.with_attr("external_mods", [*module.attrs.get("external_mods", []), *built])

    return run
