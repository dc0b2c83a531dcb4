"""Element-wise operators from one 8-bit tensor to another, as a table of their 256 results. Neon reads it by `tbl`."""

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import te_kernel, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument, let, loop
from tvm_acl_fusion.schedules.codegen.compute import Element
from tvm_acl_fusion.schedules.codegen.indexing import adjacent, as_size, ceil_div, filled, part_of
from tvm_acl_fusion.schedules.cpu import neon
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.rows import vectors
from tvm_acl_fusion.schedules.ops.dims import is_symbolic
from tvm_acl_fusion.schedules.ops.kernel import Kernel

ENTRIES = 256
_BYTES = 16  # in a vector
_CHUNK = 4096  # values that a thread takes at a time


@te_kernel
def lookup_table(kernel: Kernel) -> Element:
    """The epilogue's result for each byte, which stands for a value of the type in the config."""
    return lambda byte: (byte if kernel.config == "uint8" else (byte ^ 128) - 128).astype(kernel.config)


@tir_kernel
def look_up(kernel: Kernel, codegen: CpuCodegen, writer: EpilogueWriter, source: Argument, table: Argument) -> None:
    (output,), size = writer.outputs, source.info.size
    with loop(ceil_div(size, _CHUNK), "chunk", parallel=codegen.parallel) as chunk:
        registers = [let(table[adjacent(first, _BYTES)], "entries") for first in range(0, ENTRIES, _BYTES)]
        is_one_chunk = not is_symbolic(size) and size <= _CHUNK
        length = size if is_one_chunk else as_size(let(tirx.min(size - chunk * _CHUNK, _CHUNK), "length"), _CHUNK)
        for offset, lanes in vectors(length, _BYTES):
            position = adjacent(chunk * _CHUNK + offset, lanes)
            indices = neon.as_vector_of("uint8", neon.padded(source[position], _BYTES))
            # An instruction reads four registers. `tbx` leaves the lanes whose index is out of their range.
            values = neon.instruction("tbl4", table.info.dtype, _BYTES, *registers[:4], indices)
            for first in range(4, len(registers), 4):
                within = indices ^ filled(first * _BYTES, _BYTES, "uint8")
                values = neon.instruction(
                    "tbx4", table.info.dtype, _BYTES, values, *registers[first : first + 4], within
                )
            output[position] = part_of(values, 0, lanes)
