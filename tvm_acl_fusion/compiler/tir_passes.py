"""The passes that take scheduled functions to code: TVM's own, less those that we do not need or cannot trust."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.s_tir import pipeline as stock

from tvm_acl_fusion.compiler.summation import compensate_long_sums
from tvm_acl_fusion.schedules.codegen.intrinsics import is_opaque, opaque, through_the_stack
from tvm_acl_fusion.schedules.gpu.library import convert_halves, link
from tvm_acl_fusion.schedules.ops.dims import is_annotated


def _flatten_buffers(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's pass, without its simplifying of indices, which turns (i % 2 + 1) % 2 into i % 2 in some sums.

    It gives that up under a loop whose extent depends on another loop, so the body goes into such a pair.
    """
    outer, inner = tirx.Var("outer", "int32"), tirx.Var("inner", "int32")
    pair = tirx.For(outer, 0, 2, tirx.ForKind.SERIAL, tirx.For(inner, 0, outer + 1, tirx.ForKind.SERIAL, function.body))
    flat = tirx.transform.FlattenBuffer()(tvm.IRModule({"main": function.with_body(pair)}))["main"]
    *declarations, pair = tirx.stmt_list(flat.body)
    return flat.with_body(tirx.stmt_seq(*declarations, pair.body.body))


def _with_root_buffers(function: tirx.PrimFunc, buffers: Sequence[Any]) -> tirx.PrimFunc:
    root = function.body.block
    block = s_tir.SBlock([], root.reads, root.writes, root.name_hint, root.body, None, buffers, root.match_buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block))


def _with_predicates(function: tirx.PrimFunc, change: Callable[[Any], Any]) -> tirx.PrimFunc:
    def rewrite(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        return s_tir.SBlockRealize(realize.iter_values, change(realize.predicate), realize.block)

    return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlockRealize, rewrite)))


def _compact_buffers(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's pass, kept from what it gets wrong for symbolic sizes.

    Given a bounds check, it takes the largest integer for the size of a tile. And it enlarges whole tensors.
    """
    compact = s_tir.transform.CompactBufferAllocation
    if not any(map(is_annotated, function.params)):
        return compact()(tvm.IRModule({"main": function}))["main"]
    whole = list(function.body.block.alloc_buffers)
    hidden = _with_predicates(
        _with_root_buffers(function, []), lambda x: x if isinstance(x, tirx.IntImm) else opaque(x)
    )
    compacted = compact(is_strict=False)(tvm.IRModule({"main": hidden}))["main"]
    return _with_root_buffers(_with_predicates(compacted, lambda x: x.args[0] if is_opaque(x) else x), whole)


def _split_ragged_vector(loop: tirx.For) -> Any:
    """TVM turns a vectorised loop into scalars if it has a bounds check. Only the last vector needs that."""
    check, lane = loop.body, loop.loop_var
    if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(check, tirx.IfThenElse) or check.else_case is not None:
        return loop
    bound = check.condition
    if not isinstance(bound, tirx.LT) or not sym.detect_linear_equation(bound.a - bound.b, [lane]):
        return loop

    def at(value: Any, node: Any) -> Any:
        return tvm_ffi.structural_map(node, (tirx.Var, lambda x: value if x.same_as(lane) else x))

    scalar = tirx.Var(lane.name, lane.ty)
    return tirx.IfThenElse(
        tirx.And(at(loop.min, bound), at(loop.min + loop.extent - 1, bound)),
        tirx.For(lane, loop.min, loop.extent, loop.kind, check.then_case),
        tirx.For(scalar, loop.min, loop.extent, tirx.ForKind.SERIAL, at(scalar, check)),
    )


def _truncate(division: Any) -> Any:
    """An index and a symbolic size are never negative, but TVM cannot tell.

    It would correct each division for the sign, and analysing nests of those takes it minutes.
    """
    divisors = tirx.analysis.undefined_vars(division.b)
    reads_data = tvm_ffi.structural_walk(division, ((ir.TensorLoad, ir.Call), lambda node: tvm_ffi.VisitInterrupt()))
    if reads_data or not divisors or not all(map(is_annotated, divisors)):
        return division
    return (tirx.Div if isinstance(division, tirx.FloorDiv) else tirx.Mod)(division.a, division.b)


def _only_if(condition: bool, *passes: tvm.transform.Pass) -> tuple[tvm.transform.Pass, ...]:
    return passes if condition else ()


def _lower_blocks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    blocks, has_blocks = s_tir.transform, isinstance(function.body, s_tir.SBlockRealize)
    passes = [
        *_only_if(
            has_blocks,
            blocks.CanonicalizeLoop(),
            blocks.LowerCrossThreadReduction(),
            blocks.LowerInitBlock(),
            blocks.PlanAndUpdateBufferAllocationLocation(),
            blocks.ConvertBlocksToOpaque(),
            blocks.LiftThreadBinding(),
            tirx.transform.Apply(_compact_buffers),
        ),
        *(blocks.UnifyThreadBinding(), blocks.LowerMatchBuffer(), blocks.StmtSimplify(), blocks.LowerOpaqueBlock()),
    ]
    lowered = _flatten_buffers(tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"])
    if not has_blocks:
        return lowered
    summed = compensate_long_sums(lowered)
    rewrites = [(tirx.For, _split_ragged_vector), ((tirx.FloorDiv, tirx.FloorMod), _truncate)]
    split = tvm_ffi.structural_map(summed.body, rewrites)
    if split.same_as(summed.body):
        return summed
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": summed.with_body(split)}))["main"]


def _assume_no_alignment(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """So that kernels can read the caller's arrays where they lie. On aligned data it costs nothing."""

    def relax(attribute: tirx.AttrStmt) -> tirx.AttrStmt:
        is_alignment = attribute.attr_key == "storage_alignment"
        return (
            tirx.AttrStmt(attribute.node, attribute.attr_key, tirx.const(1, "int32"), attribute.body)
            if is_alignment
            else attribute
        )

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, relax)))


def _pipeline(is_gpu: bool) -> tuple[Any, Any, Any]:
    @tvm.transform.module_pass(opt_level=0, name="AclLowerBlocks")
    def to_flat_loops(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        functions = {name: _lower_blocks(function) for name, function in module.functions_items()}
        return tvm.IRModule(functions, attrs=module.attrs)

    # No search for common subexpressions: LLVM and the OpenCL compilers do it in a fraction of the time.
    passes = [
        to_flat_loops,
        tirx.transform.BF16ComputeLegalize(),
        tirx.transform.NarrowDataType(32),
        tirx.transform.VectorizeLoop(),
        *_only_if(
            is_gpu, tirx.transform.StorageRewrite()
        ),  # on a CPU it drops the attribute that keeps a tile off the heap
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
        *_only_if(not is_gpu, tirx.transform.Apply(through_the_stack)),
        tirx.transform.VerifyMemory(),
        *_only_if(is_gpu, s_tir.transform.ThreadSync("shared"), s_tir.transform.LowerThreadAllreduce()),
        tirx.transform.SplitHostDevice(),
        *_only_if(is_gpu, tirx.transform.Apply(convert_halves)),
        tirx.transform.MakePackedAPI(),
        tirx.transform.BF16StorageLegalize(),
        *_only_if(not is_gpu, tirx.transform.Apply(_assume_no_alignment)),
    ]
    for_the_device = tvm.transform.Sequential([stock.finalize_device_passes(), tirx.transform.Apply(link)])
    return tvm.transform.Sequential(passes), stock.finalize_host_passes, lambda: for_the_device


@functools.cache
def pipeline_name(is_gpu: bool) -> str:
    """TVM takes such a pipeline only by name."""
    name = f"tvm_acl_fusion_{'gpu' if is_gpu else 'cpu'}"
    for function in ("atan", "log1p", "tan") if is_gpu else ():  # TVM would use their names in C, such as atanf
        tirx.register_intrin_lowering(
            f"tirx.{function}", "opencl", f=lambda call, name=function: tirx.call_pure_extern(call.ty, name, *call.args)
        )
    tirx.register_tir_pipeline(name, functools.partial(_pipeline, is_gpu))
    return name
