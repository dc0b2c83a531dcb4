"""Reads the file of trace_plugin.c, and sorts its instructions into kinds."""

import functools
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from estimates import tools

FEATURES = "-mattr=+v8.6a,+fullfp16,+fp16fml,+dotprod,+i8mm,+bf16,+sve2,+sha3,+aes"
VECTOR_STACK = "vector stack"


@dataclass(frozen=True)
class Block:
    """Instructions that run straight through, as QEMU translated them."""

    address: int
    executions: int
    code: tuple[str, ...]


@dataclass(frozen=True)
class Trace:
    blocks: list[Block]
    windows: list[list[Block]]  # short stretches of the execution, evenly spread and in order

    def mix(self) -> Counter[str]:
        """The exact number of instructions of each kind that ran."""
        counts: Counter[str] = Counter()
        for block in self.blocks:
            for line in block.code:
                counts[kind_of(line)] += block.executions
        return counts


def run_llvm(program: str, options: Sequence[str], text: str) -> str:
    done = subprocess.run([*tools.llvm(program), FEATURES, *options], input=text, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{program} failed:\n{done.stderr[:2000]}")
    return done.stdout


def _disassemble(words: Sequence[str]) -> dict[str, str]:
    data = "\n".join(" ".join(f"{byte:#04x}" for byte in reversed(bytes.fromhex(word))) for word in words)
    listing = run_llvm("llvm-mc", ["--disassemble", "-triple=aarch64"], data)
    lines = (" ".join(line.partition("//")[0].split()) for line in listing.splitlines())
    return dict(zip(words, (line for line in lines if line not in ("", ".text")), strict=True))


def read_trace(path: Path) -> Trace:
    records = [line.split() for line in path.read_text().splitlines() if line]
    listed = [fields for tag, *fields in records if tag == "B"]
    assembly = _disassemble(sorted({word for fields in listed for word in fields[3:]}))
    blocks = {
        number: Block(int(address, 16), int(executions), tuple(assembly[word] for word in words))
        for number, address, executions, *words in listed
    }
    windows = [[blocks[number] for number in numbers] for tag, *numbers in records if tag == "W"]
    return Trace(list(blocks.values()), windows)


@functools.cache
def kind_of(line: str) -> str:
    """Multiplications keep their names, with [] if they are by lane."""
    mnemonic, _, operands = line.partition(" ")
    is_vector, by_lane = re.match(r"[vz]\d", operands), "[]" if operands.endswith("]") else ""
    if is_vector and mnemonic in ("fmla", "fmls"):
        return ("fmla16" if re.search(r"\.[48]?h", operands) else "fmla32") + by_lane
    if is_vector and re.fullmatch(r"(s|u|us|su|bf)(dot|mmla)|[suf]mlal2?|[su]mull2?|mla|mul", mnemonic):
        return mnemonic.removesuffix("2") + by_lane
    is_access = mnemonic.startswith(("ld", "st"))
    if is_access and re.match(r"[qdshvz{]", operands) and re.search(r"\[sp", operands):
        return VECTOR_STACK
    if mnemonic in ("ld1r", "dup", "fdiv", "prfm"):
        return mnemonic
    if is_access:
        return "load" if mnemonic.startswith("ld") else "store"
    return "other vector" if re.match(r"[vqdshbz]\d", operands) else "scalar"
