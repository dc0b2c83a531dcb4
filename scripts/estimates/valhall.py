"""Reads the code that Mesa 26 prints for a Valhall GPU, and estimates the rate at which a kernel multiplies."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_acl_fusion.schedules.ops import Conv
from tvm_acl_fusion.schedules.ops.kernel import Kernel

# Instructions a cycle in a G610 core, by Mesa's model.
ARITHMETIC_RATE, SFU_RATE = 64, 16
_UNITS = {  # the first match wins
    "load/store": r"LOAD|STORE|LD_|ST_|LEA_",
    "texture": r"TEX",
    "sfu": r"A?[LR]SHIFT|IMUL|MUX|FRCP|FRSQ|FEXP|FLOG|CLPER|CLZ",
    "fma": r"FMA[._]|FADD|FMUL|IDP",
    "cvt": r"",
}
# The products that each computes. A loop's MACs are of the first kind that it has: the others make sums or addresses.
_MULTIPLICATIONS = {"IDP": 4, "FMA.v2f16": 2, "FMA.f32": 1, "IMUL": 1}
_STATISTICS = re.compile(r"shader: \d+ instrs.* (\d+) threads.* (\d+):\d+ spills.* (\d+) registers")


@dataclass(frozen=True)
class Shader:
    registers: int
    spills: int
    has_half_the_threads: bool
    has_loop: bool
    opcodes: Counter[str]  # of its longest innermost loop, or all of them if it has no loop

    @property
    def products(self) -> list[int]:
        """How many the opcodes compute, for each of _MULTIPLICATIONS."""
        return [
            each * sum(number for opcode, number in self.opcodes.items() if opcode.startswith(prefix))
            for prefix, each in _MULTIPLICATIONS.items()
        ]

    @property
    def cycles(self) -> float:
        """A core's, for one thread to run the opcodes. Loads and latency are left out."""
        issued: Counter[str] = Counter()
        for opcode, number in self.opcodes.items():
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
    loops = _innermost_loops(code)
    counted = max(loops, key=lambda x: (len(x), x.start), default=range(len(code)))
    opcodes = Counter(code[index].split()[0] for index in counted)
    return Shader(registers, spills, threads == 1, bool(loops), opcodes)


def macs_per_cycle(kernel: Kernel, shader: Shader) -> float:
    """Of one core, in a kernel that has flops."""
    config, problem = kernel.config, kernel.problem
    if not shader.has_loop:  # the epilogue multiplies too, so the opcodes give only a bound
        macs = min(config.m0 * config.n0 * kernel.flops / 2 / problem.output.size, sum(shader.products))
        return macs / shader.cycles
    macs = next(filter(None, shader.products), 0)
    if dot := getattr(config, "dot", None):
        step = config.m0 * config.n0 * config.k0 * dot.pack
        macs = macs // step * step or macs  # the compiler may unroll the steps, and the rest are no MACs
        if isinstance(problem.op, Conv):  # the zeros that pad the channels to whole words are no work
            channels = problem.inputs[1].shape[-1]
            macs *= channels / (dot.packed_k(channels) * dot.pack)
    return macs / shader.cycles
