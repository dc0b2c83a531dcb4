"""The Arm cores, as QEMU, Linux and llvm-mca describe them."""

from dataclasses import dataclass

_V8 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
_V8_2 = f"{_V8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@dataclass(frozen=True)
class Core:
    name: str
    qemu: str  # a CPU that QEMU 7 has, with the same features
    part: int
    features: str
    model: str | None  # llvm-mca's; its in-order models are not credible for hand-scheduled code

    @property
    def cpuinfo(self) -> str:
        """Engines choose kernels by /proc/cpuinfo, and QEMU 7 would show them the host's."""
        fields = {
            "Features": self.features,
            "CPU implementer": "0x41",
            "CPU architecture": "8",
            "CPU variant": "0x2",
            "CPU part": f"{self.part:#x}",
            "CPU revision": "0",
        }
        entry = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
        return "".join(f"processor\t: {number}\n{entry}\n" for number in range(2))


CORES = {
    core.name: core
    for core in [
        Core("cortex-a76", "cortex-a76", 0xD0B, _V8_2, "neoverse-n1"),  # the N1 is the A76's design
        Core("cortex-a72", "cortex-a72", 0xD08, _V8, "cortex-a72"),
        Core("neoverse-v1", "max,sve256=on,sme=off,pauth=off", 0xD40, f"{_V8_2} i8mm bf16", "neoverse-v1"),
        Core("cortex-a55", "cortex-a76", 0xD05, _V8_2, None),
        Core("cortex-a53", "cortex-a53", 0xD03, _V8, None),
    ]
}
