"""Describes the machine that this process runs on."""

import platform
import re
from pathlib import Path

from tvm_acl_fusion.hardware import features
from tvm_acl_fusion.hardware.cores import usable_cores
from tvm_acl_fusion.hardware.description import Hardware, boot_id
from tvm_acl_fusion.runtime import ffi
from tvm_acl_fusion.runtime.opencl.devices import find_device

# Arm's own cores by part number, with LLVM's names, from the little to the big.
_ARM_CORES = {
    **{0xD04: "cortex-a35", 0xD03: "cortex-a53", 0xD05: "cortex-a55", 0xD46: "cortex-a510", 0xD80: "cortex-a520"},
    **{0xD07: "cortex-a57", 0xD08: "cortex-a72", 0xD09: "cortex-a73", 0xD0A: "cortex-a75", 0xD0B: "cortex-a76"},
    **{0xD0D: "cortex-a77", 0xD41: "cortex-a78", 0xD42: "cortex-a78ae", 0xD4B: "cortex-a78c", 0xD47: "cortex-a710"},
    **{0xD4D: "cortex-a715", 0xD81: "cortex-a720", 0xD44: "cortex-x1", 0xD48: "cortex-x2", 0xD4E: "cortex-x3"},
    **{0xD82: "cortex-x4", 0xD0C: "neoverse-n1", 0xD49: "neoverse-n2", 0xD40: "neoverse-v1", 0xD4F: "neoverse-v2"},
}
_X86_LEVELS = {"avx512vl": "x86-64-v4", "avx2": "x86-64-v3", "sse4.2": "x86-64-v2"}


def arm_core(cpuinfo: str) -> str:
    """Returns the name of the biggest Arm-designed core in /proc/cpuinfo, or "aarch64" if none is known."""
    parts = re.findall(r"CPU implementer\s*: 0x41\n(?:.+\n)*?CPU part\s*: (0x\w+)", cpuinfo)
    present = {int(part, 16) for part in parts}
    return next((name for part, name in reversed(_ARM_CORES.items()) if part in present), "aarch64")


def _cpu_name() -> str:
    if platform.machine() == "aarch64":
        return arm_core(Path("/proc/cpuinfo").read_text())
    ffi.import_compiler()  # its LLVM knows the names of x86 CPUs
    if ask_llvm := ffi.function("target.llvm_get_system_cpu", allow_missing=True):
        return str(ask_llvm())
    return next((name for feature, name in _X86_LEVELS.items() if feature in features.supported()), "x86-64")


def this_hardware(opencl: bool, device: int | str | None) -> Hardware:
    found = find_device(device) if opencl else None
    return Hardware(
        platform.machine(), _cpu_name(), tuple(sorted(features.supported())), usable_cores(), boot_id(), found
    )
