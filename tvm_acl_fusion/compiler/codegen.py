"""Plans memory, and builds and links a module's code."""

import re
from collections.abc import Iterable

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as stock

from tvm_acl_fusion.compiler import linker
from tvm_acl_fusion.compiler.in_place_calls import lower_in_place_calls
from tvm_acl_fusion.compiler.lock import one_at_a_time
from tvm_acl_fusion.compiler.objects import KernelCompiler
from tvm_acl_fusion.compiler.targets import Machine
from tvm_acl_fusion.compiler.tir_passes import pipeline_name
from tvm_acl_fusion.errors import TargetError
from tvm_acl_fusion.schedules.codegen.scalars import generate
from tvm_acl_fusion.schedules.ops.kernel import Kernel


def plan_memory(module: tvm.IRModule, machine: Machine, is_dynamic: bool) -> tvm.IRModule:
    """Runs TVM's last Relax passes, which allocate the buffers and lower the module for the VM.

    The static planner shares only buffers of provably equal size, so with dynamic shapes the allocator reuses them.
    """
    target, skipped = machine.tvm_target, ["StaticPlanBlockMemory"] * is_dynamic
    with target, tvm.transform.PassContext(disabled_pass=skipped):
        passes = [*stock.dataflow_lower_passes(target), lower_in_place_calls, *stock.finalize_passes(target)]
        return tvm.transform.Sequential(passes)(module)


@one_at_a_time()
def generate_all(kernels: Iterable[Kernel], machine: Machine) -> tvm.IRModule:
    distinct = {kernel.name: kernel for kernel in kernels}
    return tvm.IRModule({name: generate(kernel, machine.device_spec) for name, kernel in distinct.items()})


def split_off_functions(module: tvm.IRModule) -> tuple[tvm.IRModule, dict[str, tirx.PrimFunc]]:
    """Returns the module with its TIR functions declared as external, and those functions by their symbols.

    The VM's shape functions stay, because they are tiny and many.
    """
    module, functions = module.clone(), {}
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_host_func"):
            functions[symbol := str(function.attrs["global_symbol"])] = function
            module[name] = relax.ExternFunc(symbol)
    # Given no function to build, TVM makes a C module, which needs its headers and a compiler to run.
    module["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    return module, functions


def _check_float64(opencl: tvm.runtime.Module, machine: Machine) -> None:
    """Refuses OpenCL kernels that use float64, if the device is known to lack it."""
    sources = [] if machine.has_float64 else opencl.inspect_source().split("// Function: ")
    if names := [
        source.split()[0].removesuffix("_kernel") for source in sources if re.search(r"\bdouble\d*\b", source)
    ]:
        raise TargetError(
            f"{machine.device or machine.name} lacks float64 (cl_khr_fp64), which these kernels use: "
            f"{', '.join(names)}; convert the model to float32, or compile it for a CPU"
        )


@one_at_a_time()
def build_library(
    module: tvm.IRModule, kernels: Iterable[Kernel], machine: Machine, compiler: KernelCompiler | None = None
) -> bytes:
    """Returns a shared library with the kernels, the fallbacks and the VM's code. `module` has been lowered."""
    module, functions = split_off_functions(module)
    sources = {**{kernel.name: kernel for kernel in kernels}, **functions}
    objects = (compiler or KernelCompiler()).compile(sources, machine)
    built = relax.build(module, machine.tvm_target, relax_pipeline=None, tir_pipeline=pipeline_name(machine.is_gpu)).mod
    if devices := [code.device for code in objects if code.device]:
        _check_float64(opencl := linker.merge_opencl(devices), machine)
        built.imports[0].import_module(opencl)
    return linker.link([*linker.object_files(built), *(code.host for code in objects)], machine.processor.architecture)


@one_at_a_time()
def build_functions(functions: tvm.IRModule, machine: Machine) -> tvm.runtime.Module:
    return tirx.build(functions, machine.tvm_target, pipeline_name(machine.is_gpu))


def source_of(kernels: Iterable[Kernel], machine: Machine) -> str:
    """OpenCL C for a GPU, and TIR for a CPU."""
    functions = generate_all(kernels, machine)
    if machine.is_gpu and functions.functions:
        return str(build_functions(functions, machine).imports[0].inspect_source())
    return "\n\n".join(function.script() for _, function in functions.functions_items())
