"""Reads the code that Mesa 26 prints for a Valhall GPU, and estimates the rate at which a kernel multiplies."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

# Instructions a cycle in a G610 core, by Mesa's model.
ARITHMETIC_RATE, SFU_RATE = 64, 16
_UNITS = {  # the first match wins
    "load/store": r"LOAD|STORE|LD_|ST_|LEA_",
    "texture": r"TEX",
    "sfu": r"A?[LR]SHIFT|IMUL|MUX|FRCP|FRSQ|FEXP|FLOG|CLPER|CLZ",
    "fma": r"FMA[._]|FADD|FMUL|IDP",
    "cvt": r"",
}
_STATISTICS = re.compile(r"shader: \d+ instrs.* (\d+) threads.* (\d+):\d+ spills.* (\d+) registers")
_MODIFIERS = re.compile(r"\.(wait\w*|slot\d|reconverge|end|unsigned|discard)")


@dataclass(frozen=True)
class Shader:
    registers: int
    spills: int
    has_half_the_threads: bool
    loop: Counter[str]  # the opcodes of its longest innermost loop, or all of them if it has no loop

    def _count(self, pattern: str) -> int:
        return sum(number for opcode, number in self.loop.items() if re.match(pattern, opcode))

    def macs(self, is_integer: bool) -> int:
        """In one turn of the loop. An integer kernel's FMAs requantise, and a float kernel's IMULs make addresses."""
        if is_integer:
            return 4 * self._count("IDP") or self._count("IMUL")
        return self._count(r"FMA\.f32") + 2 * self._count(r"FMA\.v2f16")

    @property
    def cycles(self) -> float:
        """A core's, for one thread's turn of the loop. Loads and latency are left out."""
        issued: Counter[str] = Counter()
        for opcode, number in self.loop.items():
            unit = next(unit for unit, pattern in _UNITS.items() if re.match(pattern, opcode))
            issued[unit] += number * (2 if re.search(r"\.[us]64", opcode) else 1)
        return max((issued["fma"] + issued["cvt"] + issued["sfu"]) / ARITHMETIC_RATE, issued["sfu"] / SFU_RATE)


def _innermost_loops(code: Sequence[str]) -> list[range]:
    branches = ((index, re.match(r"BRANCH.*offset:(-\d+)", line)) for index, line in enumerate(code))
    loops = {range(index + 1 + int(back[1]), index + 1) for index, back in branches if back}
    return [x for x in loops if not any(x.start <= y.start and y.stop <= x.stop for y in loops - {x})]


def read_shader(log: str) -> Shader:
    statistics = _STATISTICS.search(log)
    if not statistics:
        raise SystemExit("Mesa printed no statistics that we know; this reads those of Mesa 26")
    threads, spills, registers = map(int, statistics.groups())
    listing = log[: statistics.start()].rpartition("\n}")[2]  # the machine code follows the last dump of the IR
    code = [line.strip() for line in listing.splitlines()[1:] if line.startswith(" ")]
    loop = max(_innermost_loops(code), key=lambda x: (len(x), x.start), default=range(len(code)))
    return Shader(registers, spills, threads == 1, Counter(_MODIFIERS.sub("", code[i].split()[0]) for i in loop))
