"""Describes a machine and its OpenCL device, so that another machine can compile for them."""

import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    platform: str
    kind: str  # GPU, CPU or accelerator
    compute_units: int
    work_group: int
    local_memory: int
    capability: int = 0  # NVIDIA's compute capability, such as 90
    vendor: str = ""
    has_float64: bool = True
    has_half_arithmetic: bool = False  # cl_khr_fp16
    has_images: bool = True
    shares_host_memory: bool = False


@dataclass(frozen=True)
class Hardware:
    architecture: str
    cpu: str  # a name that `--target` takes
    features: tuple[str, ...]
    cores: int
    boot: str  # the kernel's boot id, which tells whether two processes run on one machine
    opencl: Device | None

    @classmethod
    def from_message(cls, fields: dict[str, Any]) -> "Hardware":
        opencl = fields["opencl"] and Device(**fields["opencl"])
        return replace(cls(**fields), features=tuple(fields["features"]), opencl=opencl)

    @property
    def name(self) -> str:
        return self.opencl.name if self.opencl else self.cpu

    @property
    def is_this_machine(self) -> bool:
        return (self.boot, self.architecture) == (boot_id(), platform.machine())


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
