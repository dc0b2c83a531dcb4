"""The list of passes. ONNX models, `pipeline()` and the public `OperatorGraph` each run a stretch of it."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm

from tvm_acl_fusion.compiler import calls, codegen, fallback
from tvm_acl_fusion.compiler.lock import one_at_a_time
from tvm_acl_fusion.compiler.objects import KernelCompiler
from tvm_acl_fusion.compiler.options import Options
from tvm_acl_fusion.compiler.parameters import PackedParameters
from tvm_acl_fusion.compiler.shape_binding import bind_shapes
from tvm_acl_fusion.compiler.symbolic_fallback import lower_symbolic_fallbacks
from tvm_acl_fusion.graph import attention, fusion, in_place, lowering, storage, views
from tvm_acl_fusion.graph.fused_graph import from_partition
from tvm_acl_fusion.graph.shape_checks import ShapeProgram
from tvm_acl_fusion.relay_patterns.blocks import Expr, dataflow_blocks
from tvm_acl_fusion.relay_patterns.canonical_forms import canonicalize
from tvm_acl_fusion.relay_patterns.layout import propagate_layout
from tvm_acl_fusion.relay_patterns.partition import partition
from tvm_acl_fusion.schedules.ops.kernel import Kernel
from tvm_acl_fusion.schedules.ops.targets import Target


@dataclass
class Compilation:
    """The state that the passes work on."""

    module: tvm.IRModule
    options: Options
    declared_halves: set[Expr] | None = None  # if given, only these variables may be stored in 16 bits
    shapes: ShapeProgram | None = None  # if the module has symbolic sizes or control flow
    parameters: PackedParameters = field(default_factory=PackedParameters)
    regions: list[Any] = field(init=False)  # each dataflow block: first in Relax, then a fused graph, then a workload
    owners: list[str] = field(init=False)  # the name of each region's function
    kernel_compiler: KernelCompiler | None = None
    library: bytes = b""

    def __post_init__(self) -> None:
        blocks = dataflow_blocks(self.module)
        self.owners, self.regions = [name for name, _ in blocks], [block for _, block in blocks]

    @property
    def target(self) -> Target:
        return self.options.machine.device_spec

    @property
    def kernels(self) -> list[Kernel]:
        return [unit.kernel for workload in self.regions for unit in workload.units]

    def run(self, first: str = "canonicalize", last: str = "build") -> "Compilation":
        names = [x.name for x in PASSES]
        with one_at_a_time():
            for name, result, apply in PASSES[names.index(first) : names.index(last) + 1]:
                start = time.perf_counter()
                setattr(self, result, [apply(x, self) for x in self.regions] if result == "regions" else apply(self))
                if self.options.debug:
                    self._print(name, result, time.perf_counter() - start)
        return self

    def _print(self, name: str, result: str, seconds: float) -> None:
        shown = {"regions": self.regions, "module": [self.module], "library": [f"{len(self.library):,} bytes"]}[result]
        print(f"=== {name}: {1000 * seconds:.1f} ms", *shown, sep="\n", file=sys.stderr)


class Pass(NamedTuple):
    name: str
    result: str  # the field of the compilation that it replaces
    apply: Callable[..., Any]


def _on_regions(name: str, apply: Callable[[Any, Compilation], Any]) -> Pass:
    return Pass(name, "regions", apply)


def _on_module(name: str, apply: Callable[[Compilation], tvm.IRModule]) -> Pass:
    return Pass(name, "module", apply)


PASSES = [
    # Relax dataflow blocks
    _on_regions("canonicalize", lambda block, c: canonicalize(block)),
    _on_regions("propagate_layout", lambda block, c: propagate_layout(block, c.declared_halves or set())),
    _on_regions("canonicalize_again", lambda block, c: canonicalize(block)),  # transposes hid some pads and scales
    _on_regions("partition", lambda block, c: from_partition(partition(block))),
    # Fused graphs
    _on_regions("fold_padding", lambda graph, c: fusion.fold_padding(graph)),
    _on_regions("fuse_attention", lambda graph, c: attention.fuse_attention(graph) if c.options.fuse else graph),
    _on_regions("fuse_epilogues", lambda graph, c: fusion.fuse_epilogues(graph) if c.options.fuse else graph),
    _on_regions("fold_views", lambda graph, c: fusion.remove_dead_code(fusion.fold_views(graph))),
    _on_regions("fold_conversions", lambda graph, c: fusion.remove_dead_code(storage.fold_conversions(graph))),
    _on_regions("choose_quantized_types", lambda graph, c: storage.choose_quantized_types(graph, c.target)),
    _on_regions(
        "choose_half_types",
        lambda graph, c: storage.choose_half_types(
            graph, c.target, c.options.precision, c.declared_halves, c.options.keep_fp32
        ),
    ),
    _on_regions(
        "store_in_place", lambda graph, c: in_place.store_in_place(graph, c.target) if c.options.fuse else graph
    ),
    _on_regions("rearrange_views", lambda graph, c: views.rearrange_views(graph, c.target)),
    _on_regions(
        "select_algorithms", lambda graph, c: lowering.select_algorithms(graph, c.target, c.options.best_configs)
    ),
    _on_regions("lower", lambda graph, c: lowering.lower(graph, c.target, c.options.best_configs.link, c.options.fuse)),
    # The Relax module
    _on_module("call_kernels", lambda c: calls.call_kernels(c.module, c.regions, c.parameters)),
    _on_module("lower_symbolic_fallbacks", lambda c: lower_symbolic_fallbacks(c.module) if c.shapes else c.module),
    _on_module("lower_fallbacks", lambda c: fallback.lower_fallbacks(c.module, c.options.machine)),
    _on_module("lift_constants", lambda c: calls.lift_constants(c.module, c.parameters)),
    _on_module("bind_shapes", lambda c: bind_shapes(c.module, c.shapes, c.owners, c.regions) if c.shapes else c.module),
    _on_module("plan_memory", lambda c: codegen.plan_memory(c.module, c.options.machine, bool(c.shapes))),
    Pass(
        "build", "library", lambda c: codegen.build_library(c.module, c.kernels, c.options.machine, c.kernel_compiler)
    ),
]
