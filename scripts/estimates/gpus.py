"""Compiles OpenCL kernels with Mesa's drivers for GPUs that are not there, and caches what the compilers print."""

import contextlib
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from estimates import rusticl, tools
from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.targets import Machine
from tvm_acl_fusion.schedules.ops.kernel import Kernel

BUILD_OPTIONS = "-w -D NVIDIA_SM=0 -D READS_IMAGE"  # the runtime's, where a kernel's weights fit an image


@dataclass(frozen=True)
class Gpu:
    name: str
    target: str  # ours
    driver: str
    settings: Mapping[str, str]  # its id, and what the compiler is to print

    @property
    def mesa(self) -> Path:
        return tools.arm_mesa() if self.driver == "panfrost" else tools.native_mesa()


_G610 = {"PAN_GPU_ID": "a867", "BIFROST_MESA_DEBUG": "shaders,shaderdb"}
G610 = Gpu("mali-g610", "mali-g610", "panfrost", _G610)
OTHERS = {
    gpu.name: gpu
    for gpu in [
        Gpu("mali-g52", "mali-g52", "panfrost", {"PAN_GPU_ID": "7402", "BIFROST_MESA_DEBUG": "shaderdb"}),
        Gpu("adreno-660", "adreno", "freedreno", {"FD_GPU_ID": "660", "IR3_SHADER_DEBUG": "disasm"}),
    ]
}


@dataclass(frozen=True)
class Build:
    source: Path
    log: Path

    @property
    def succeeded(self) -> bool:
        return self.log.read_text().endswith("## status 0\n")


def sources_of(kernels: Iterable[Kernel], machine: Machine) -> dict[str, str]:
    """Each kernel's program, by its name. TVM's prototypes of the other kernels would defeat the cache."""
    chunks = codegen.source_of(kernels, machine).split("// Function: ")[1:]
    parts = (chunk.partition("\n") for chunk in chunks)
    return {name.removesuffix("_kernel"): re.sub(r"(?m)^__kernel .*;\n", "", text) for name, _, text in parts}


@contextlib.contextmanager
def _builder(gpu: Gpu) -> Iterator[tuple[tools.Command, dict[str, str]]]:
    """The command and environment of build_kernels.c. A shim that executes nothing stands in for Linux's driver."""
    root, shim = gpu.mesa, f"lib{gpu.driver}_noop_drm_shim.so"
    if gpu.driver == "panfrost":
        program = tools.kernel_builder(root, "aarch64-linux-gnu-gcc")
        environment = rusticl.environment(gpu.driver, root / "etc/OpenCL/vendors/rusticl.icd")
        yield ["qemu-aarch64", "-cpu", "cortex-a76", "-L", root, "-E", f"LD_PRELOAD={shim}", program], environment
    else:
        with rusticl.native_icd() as icd:
            environment = rusticl.environment(gpu.driver, icd) | {"MESA_LOADER_DRIVER_OVERRIDE": "msm"}
            yield [*tools.with_own_libraries(root), "--preload", shim, tools.kernel_builder(root, "gcc")], environment


def _run_compiler(gpu: Gpu, files: Sequence[Path]) -> str:
    with _builder(gpu) as (command, environment):
        command += [BUILD_OPTIONS, *files]
        # In tools.BUILD, so that a crash leaves its core file there.
        done = subprocess.run(command, env={**environment, **gpu.settings}, cwd=tools.BUILD, capture_output=True)
    output = (done.stdout + done.stderr).decode(errors="replace")
    if "## file " not in output:
        raise SystemExit(f"Mesa did not start, and ended with {done.returncode}:\n{output}")
    return output


def build_all(gpu: Gpu, sources: Mapping[str, str]) -> dict[str, Build]:
    folder = gpu.mesa.parent / "kernels" / gpu.name  # beside the compiler, so that the two are deleted together
    folder.mkdir(parents=True, exist_ok=True)
    builds = {}
    for name, text in sources.items():
        source = folder / f"{name}-{tools.digest(text, BUILD_OPTIONS, repr(gpu))}.cl"
        source.write_text(text)
        builds[name] = Build(source, source.with_suffix(".log"))
    # If a kernel crashes the compiler, its log has no status, and the next turn goes on after it.
    while missing := [build.source for build in builds.values() if not build.log.exists()]:
        tools.progress(f"Compiling {len(missing)} kernels for {gpu.name}")
        for part in _run_compiler(gpu, missing).split("## file ")[1:]:
            path, _, log = part.partition("\n")
            Path(path).with_suffix(".log").write_text(re.sub(r"(?s)(## status \S+\n).*", r"\1", log))
    return builds
