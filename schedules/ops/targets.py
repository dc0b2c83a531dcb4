"""What the schedules know about a CPU or a GPU. To add a GPU, add a row to `GPUS`."""

import re
from dataclasses import dataclass

from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32, S8S8, SMULL, SPLIT_K_DOTS, TENSOR_CORE_DOTS, U8S8, Dot
from tvm_acl_fusion.schedules.ops.tensors import Declined

CACHE_LINE = 16  # float32 values


@dataclass(frozen=True)
class Core:
    """The throughput and the memory of one CPU core, for the cost model."""

    fma_pipes: float  # vector FMAs in a cycle
    load_pipes: float  # vector loads in a cycle
    l2_bytes: int  # its share, where several cores have one L2 cache
    warm_bytes_a_cycle: float  # for what the previous kernel wrote
    cold_bytes_a_cycle: float  # from DRAM or the last-level cache, where weights are within a model
    widening_cost: int = 1  # of an integer multiplication such as `smlal`, in FMAs
    is_in_order: bool = False  # LLVM then issues loads early, which takes more registers


ZEN_5 = Core(2, 2, 1 << 20, 16, 6)
CORTEX_A76 = Core(2, 2, 512 << 10, 12, 4, 2)  # 4 bytes a cycle is a board's 10 GB/s
# A pattern for LLVM's name of an Arm core, and its class. Any other counts as a Cortex-A76.
ARM_CORES = {
    r"cortex-a(34|35|53)$": Core(1, 0.5, 128 << 10, 4, 2, is_in_order=True),
    r"cortex-a(55|65|320|5[12]0)": Core(1, 0.5, 128 << 10, 6, 3, is_in_order=True),
    r"cortex-a(57|72|73|75)$": Core(1, 1, 256 << 10, 8, 3),
    r"cortex-x|neoverse-v|apple-|oryon|grace": Core(4, 3, 1 << 20, 16, 6, 2),
}


def arm_core_named(name: str) -> Core:
    return next((core for pattern, core in ARM_CORES.items() if re.match(pattern, name)), CORTEX_A76)


@dataclass(frozen=True)
class CpuTarget:
    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    dots: tuple[Dot, ...] = ()  # those that it has an instruction for
    core: Core = ZEN_5
    is_neon: bool = False

    @property
    def tile_registers(self) -> int:
        """The registers that a default tile may fill without spilling."""
        return self.registers - (4 if self.core.is_in_order else 0)

    def lanes_for(self, dot: Dot) -> int:
        """The number of columns in a vector register of accumulators."""
        if dot in SPLIT_K_DOTS:
            return self.lanes // dot.kr
        return self.lanes * (2 if dot.accumulator == "float16" else 1)

    def panel_multiple(self, dot: Dot) -> int:
        """The number of columns in a vector of packed weights, or in one of accumulators if that has more."""
        return self.lanes_for(dot) * (2 if dot == SMULL else 1)

    def check_tile(self, m0: int, n0: int, dot: Dot = FLOAT32) -> Declined | None:
        """Says why m0 × n0 accumulators do not fit the vector registers, if they do not."""
        if n0 % (multiple := self.panel_multiple(dot)):
            return Declined(f"n0 must be a multiple of the {multiple} lanes of a vector")
        is_too_large = m0 * (n0 // self.lanes_for(dot)) > self.registers - 2
        return Declined(f"the tile does not fit {self.registers} registers") if is_too_large else None


AVX512 = CpuTarget(lanes=16, registers=32)
AVX2 = CpuTarget(lanes=8, registers=16)
SSE = CpuTarget(lanes=4, registers=16)
NEON = CpuTarget(lanes=4, registers=32, core=CORTEX_A76, is_neon=True)


@dataclass(frozen=True)
class GpuTarget:
    name: str
    architecture: str
    local_memory: int = 0  # bytes on the chip that a work-group may use; 0 where it is ordinary memory
    work_group: int = 64  # the most threads that we put in a work-group
    cores: int = 8  # compute units to keep busy
    dots: tuple[Dot, ...] = (U8S8,)  # emulated where a device lacks the instruction
    has_images: bool = True  # unless the device says otherwise; a kernel that asks for one can do without
    macs_per_byte: int = 15  # float32 multiply-adds in the time that a byte takes to or from main memory


Target = CpuTarget | GpuTarget


def _mali(name: str, architecture: str) -> GpuTarget:
    """Its dot product takes signed bytes. Four Valhall cores do about 150 GMAC/s, on a board with 10 GB/s."""
    is_old = architecture in ("midgard", "bifrost")
    return GpuTarget(name, architecture, dots=(S8S8, FLOAT16), macs_per_byte=5 if is_old else 15)


def _malis(architecture: str, *models: str) -> list[tuple[str, GpuTarget]]:
    return [(rf"mali-{model}\b", _mali(f"mali-{model}", architecture)) for model in models]


# A pattern for the device's name, and its target. The first match wins.
GPUS: list[tuple[str, GpuTarget]] = [
    *_malis("bifrost", "g31", "g51", "g52", "g71", "g72", "g76"),
    *_malis("valhall", "g57", "g68", "g77", "g78", "g78ae", "g310", "g510", "g610", "g615", "g710", "g715"),
    *_malis("fifth-generation", "g620", "g720"),
    (r"mali-lodx\b", _mali("mali-g610", "valhall")),  # Rockchip's driver gives the code name
    (r"mali-t\d", _mali("mali-midgard", "midgard")),
    (r"(mali|immortalis)-[a-z]", _mali("mali", "fifth-generation")),
    # Mesa's names are like FD660. The dot product takes one signed and one unsigned operand.
    (r"adreno|^fd\d{3}", GpuTarget("adreno", "adreno", work_group=128, dots=(U8S8, FLOAT16))),
    (
        r"nvidia|geforce|quadro|tesla|^[a-z]\d+-(sxm|pcie)",
        GpuTarget("nvidia", "nvidia", 48 * 1024, work_group=256, cores=132, dots=(U8S8, *TENSOR_CORE_DOTS)),
    ),
]
# For a GPU whose name is not known: a pattern for its vendor, and the name of its target.
VENDORS = {r"\barm\b": "mali", r"qualcomm|freedreno": "adreno", r"nvidia": "nvidia"}
WITHOUT_FLOAT64 = ("midgard", "bifrost", "valhall", "fifth-generation", "adreno")  # architectures
# OpenCL promises every device 32 KiB of local memory.
GENERIC_GPU = GpuTarget("generic-gpu", "generic", 32 * 1024, work_group=128, cores=16)
GPU_NAMES = {target.name: target for _, target in [*GPUS, ("", GENERIC_GPU)]}


def gpu_named(name: str) -> GpuTarget | None:
    """The target with this name, or the one for a device that calls itself so."""
    name = name.lower()
    return GPU_NAMES.get(name) or next((target for pattern, target in GPUS if re.search(pattern, name)), None)


def gpu_of_device(name: str, vendor: str, kind: str) -> GpuTarget:
    """The target for an OpenCL device. Arm, Qualcomm and NVIDIA make CPUs too, which PoCL lists under their names."""
    if kind != "GPU":
        return GENERIC_GPU
    by_vendor = (GPU_NAMES[target] for pattern, target in VENDORS.items() if re.search(pattern, vendor.lower()))
    return gpu_named(name) or next(by_vendor, GENERIC_GPU)
