"""From what a user names as the target to what the schedules and TVM need."""

import difflib
import platform
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm.target import codegen

from tvm_acl_fusion.compiler.lock import one_at_a_time
from tvm_acl_fusion.errors import TargetError
from tvm_acl_fusion.hardware import features as this_machine
from tvm_acl_fusion.hardware.description import Device, Hardware
from tvm_acl_fusion.hardware.features import Requirements
from tvm_acl_fusion.runtime.opencl.devices import find_device
from tvm_acl_fusion.schedules.ops import targets
from tvm_acl_fusion.schedules.ops.dots import BF16, BFMMLA, FLOAT16, S8S8, S16, SMMLA, SMULL, TENSOR_CORE_DOTS, U8S8
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, GpuTarget

TargetLike = Any  # a name, or a tvm.target.Target or its dict

_TRIPLES = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}
# LLVM's loop vectoriser miscompiles indices that wrap around. Our schedules vectorise explicitly.
_LLVM_OPTIONS = ["-vectorize-loops=0"]
# By architecture, the widest first: the feature that a vector unit needs, the unit, and what each dot product needs.
_VECTOR_UNITS = {
    "x86_64": [
        ("avx512f", targets.AVX512, {U8S8: "avx512vnni", S16: "avx512bw", BF16: "avx512bf16"}),
        ("avx", targets.AVX2, {U8S8: "avxvnni", S16: "avx2"}),
        ("", targets.SSE, {S16: ""}),
    ],
    "aarch64": [
        (
            "",
            targets.NEON,
            {SMMLA: "i8mm", S8S8: "dotprod", SMULL: "", S16: "", BFMMLA: "bf16", BF16: "bf16", FLOAT16: "fullfp16"},
        )
    ],
}
_ARM_EXTENSIONS = ("dotprod", "i8mm", "fullfp16", "bf16")  # those that our micro-kernels use
_MMA_CAPABILITY = 80  # of the first NVIDIA GPUs with the instruction that we use


@dataclass(frozen=True)
class Processor:
    """The CPU that runs the kernels, or that launches them on a GPU."""

    name: str
    architecture: str
    features: tuple[str, ...]  # those that the code may use and that a CPU may lack
    llvm: tvm.target.Target


@dataclass(frozen=True)
class Machine:
    name: str
    device_spec: targets.Target  # what the schedules know about the CPU or GPU
    processor: Processor
    device: str | None = None  # the OpenCL device that the tiles were chosen for, if they were for one
    has_float64: bool = True  # unless we know that the device which will run the code lacks it

    @property
    def is_gpu(self) -> bool:
        return isinstance(self.device_spec, GpuTarget)

    @property
    def requirements(self) -> Requirements:
        return Requirements(self.name, self.is_gpu, self.processor.architecture, self.processor.features)

    @property
    def tvm_target(self) -> tvm.target.Target:
        if isinstance(self.device_spec, CpuTarget):
            return self.processor.llvm.with_host(self.processor.llvm)
        limit = self.device_spec.work_group
        return tvm.target.Target(
            {"kind": "opencl", "max_num_threads": limit, "max_threads_per_block": limit}, self.processor.llvm
        )


def _processor(name: str, settings: dict[str, Any]) -> Processor:
    architecture = str(settings.get("mtriple") or platform.machine()).split("-")[0]
    if architecture not in _TRIPLES:
        raise TargetError(f"cannot compile for {architecture}: the CPU must be one of {', '.join(_TRIPLES)}")
    options = [*settings.get("cl-opt", []), *_LLVM_OPTIONS]
    llvm = tvm.target.Target({"mtriple": _TRIPLES[architecture], **settings, "kind": "llvm", "cl-opt": options})
    features = set(codegen.llvm_get_cpu_features(llvm)) & set(this_machine.FEATURES[architecture])
    return Processor(name, architecture, tuple(sorted(features)), llvm)


def _cpu_names() -> dict[str, str]:
    """Each CPU that LLVM knows, with its triple."""
    triples = sorted(_TRIPLES.items(), key=lambda item: item[0] == platform.machine())
    probes = [(triple, tvm.target.Target({"kind": "llvm", "mtriple": triple})) for _, triple in triples]
    return {str(name): triple for triple, probe in probes for name in codegen.llvm_get_cpu_archlist(probe)}


def _as_reported(name: str, settings: dict[str, Any], features: Collection[str]) -> Processor:
    """A model of CPU with the features that it reports. A virtual machine may hide some, and a new core has more."""
    model = _processor(name, settings)
    hidden = [f"-{feature}" for feature in model.features if feature not in features]
    more = [f"+{feature}" for feature in _ARM_EXTENSIONS if feature in features and feature not in model.features]
    return _processor(name, settings | {"mattr": hidden + more})


def _processor_of(hardware: Hardware) -> Processor:
    model = _find_processor(hardware.cpu if hardware.cpu in _cpu_names() else hardware.architecture)
    assert model
    settings = {"mcpu": model.llvm.attrs["mcpu"], "mtriple": _TRIPLES[model.architecture]}
    return _as_reported(model.name, settings, hardware.features)


def _find_processor(cpu: TargetLike) -> Processor | None:
    if isinstance(cpu, tvm.target.Target):
        settings = {key: value for key, value in cpu.export().items() if key != "host"}
        return _processor(str(settings.get("mcpu", "llvm")), settings) if cpu.kind.name == "llvm" else None
    if cpu == "cpu":
        name = str(codegen.llvm_get_system_cpu())
        return _as_reported(name, {"mcpu": name}, this_machine.supported())
    if "+" in str(cpu):  # such as aarch64+dotprod
        name, *features = cpu.split("+")
        model = _find_processor(name)
        if not model or model.architecture != "aarch64" or not set(features) <= set(_ARM_EXTENSIONS):
            raise TargetError(f"unknown target {cpu!r}: after an Arm CPU's name, + takes {', '.join(_ARM_EXTENSIONS)}")
        return _processor_of(Hardware(model.architecture, name, (*model.features, *features), 1, "", None))
    if cpu == "llvm":
        return _processor(cpu, {})
    if cpu in _TRIPLES:  # any CPU of that architecture
        return _processor(cpu, {"mcpu": "generic" if cpu == "aarch64" else "x86-64", "mtriple": _TRIPLES[cpu]})
    triple = _cpu_names().get(cpu)
    return _processor(cpu, {"mcpu": cpu, "mtriple": triple}) if triple else None


def _vector_unit(processor: Processor) -> CpuTarget:
    unit, needs = next(row[1:] for row in _VECTOR_UNITS[processor.architecture] if row[0] in (*processor.features, ""))
    dots = tuple(dot for dot, feature in needs.items() if feature in (*processor.features, ""))
    return replace(unit, dots=dots, core=targets.arm_core_named(processor.name) if unit.is_neon else unit.core)


def gpu_for(device: Device) -> GpuTarget:
    """The target for the device's name or vendor, within the device's own limits."""
    target = targets.gpu_of_device(device.name, device.vendor, device.kind)
    dots = [x for x in target.dots if x not in TENSOR_CORE_DOTS or device.capability >= _MMA_CAPABILITY]
    has_halves = device.has_half_arithmetic and target.architecture != "nvidia"  # whose tensor cores are faster
    return replace(
        target,
        work_group=min(target.work_group, 1 << (device.work_group.bit_length() - 1)),
        local_memory=target.local_memory if device.local_memory >= target.local_memory else 0,
        cores=device.compute_units,
        dots=(*(x for x in dots if x != FLOAT16), *([FLOAT16] if has_halves else [])),
        has_images=device.has_images,
    )


def _has_float64(gpu: GpuTarget, host: Processor, device: Device | None) -> bool:
    """Here a GPU's name only chooses tiles, which any device may run. Cross-compiled code is for that very GPU."""
    if device:
        return device.has_float64
    return host.architecture == platform.machine() or gpu.architecture not in targets.WITHOUT_FLOAT64


def is_gpu(target: TargetLike) -> bool:
    if isinstance(target, dict | tvm.target.Target):
        return bool(tvm.target.Target(target).kind.name == "opencl")
    return isinstance(target, str) and (target == "opencl" or targets.gpu_named(target) is not None)


@one_at_a_time()
def resolve(
    target: TargetLike,
    host: TargetLike | None = None,
    device: int | str | None = None,
    hardware: Hardware | None = None,
) -> Machine:
    """With `hardware`, the names `cpu` and `opencl` and a GPU's host refer to that machine."""
    if isinstance(target, dict):
        target = tvm.target.Target(target)
    gpu: GpuTarget | None = None
    found: Device | None = None
    if isinstance(target, tvm.target.Target):
        if target.kind.name == "opencl":
            gpu, host = targets.gpu_named(str(target.attrs.get("model", ""))), host or target.host
    elif not isinstance(target, str):
        raise TargetError(f"a target is a name or a tvm.target.Target, not {type(target).__name__}")
    else:
        gpu = targets.gpu_named(target)
    if is_gpu(target) and not gpu:
        gpu = gpu_for(found := (hardware and hardware.opencl) or find_device(device))
    if not gpu and (host is not None or device is not None):
        raise TargetError("host and device go with an OpenCL target; for a CPU, name that CPU as the target")
    # Code that only launches kernels gains nothing from a CPU's features, so by default it runs on any.
    cpu = (host or "llvm") if gpu else target
    if hardware and not hardware.is_this_machine and (cpu == "cpu" or (gpu and not host)):
        processor: Processor | None = _processor_of(hardware)
    else:
        processor = _find_processor(cpu)
    if processor is None:
        close = difflib.get_close_matches(str(cpu), ["cpu", "opencl", *targets.GPU_NAMES, *_cpu_names()], n=3)
        hint = f" (did you mean {' or '.join(close)}?)" if close else ""
        raise TargetError(
            f"unknown {'host' if gpu else 'target'} {str(cpu)!r}{hint}: "
            "use cpu, opencl, a GPU such as mali-g710, adreno or nvidia, or a CPU such as cortex-a76 or haswell"
        )
    if not gpu:
        return Machine(processor.name, _vector_unit(processor), processor)
    has_float64 = _has_float64(gpu, processor, found or (hardware.opencl if hardware else None))
    return Machine(gpu.name, gpu, processor, found.name if found else None, has_float64)
