"""Estimates a trace's cycles with llvm-mca. Every load hits L1, and every branch is predicted."""

import functools
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from estimates.traces import Block, Trace, kind_of, run_llvm

SAMPLING_ERROR = 0.01  # the standard error at which sampling stops, as a share of the estimate
FIRST_SAMPLE = 128  # windows
LOOP_ITERATIONS = 100
_SYSTEM = re.compile(r"svc|mrs|msr|dc$|dmb|isb|hint|bti|pac|aut|cas|swp|ld(add|clr|set|a)|stl|reta")
_POST_INDEXED_STORE = re.compile(r"(st.* \[(\w+)\]), (#-?\d+|x\d+)")
_PRE_INDEXED_STORE = re.compile(r"(st.* \[(\w+), (#-?\d+)\])!")


@functools.cache
def _for_simulation(line: str) -> tuple[str, ...]:
    """What llvm-mca gets in place of an instruction that it would misjudge."""
    mnemonic = line.partition(" ")[0]
    if mnemonic in ("bl", "blr", "ret", "br"):  # it counts 100 cycles for a call
        return ("b #0",)
    if _SYSTEM.match(mnemonic):  # its models lack some of these
        return ("nop",)
    # It makes the new address wait for the stored value, which chains a loop's turns. A core updates it apart.
    if store := _POST_INDEXED_STORE.fullmatch(line) or _PRE_INDEXED_STORE.fullmatch(line):
        access, base, step = store.groups()
        return access, f"add {base}, {base}, {step}"
    return (line,)


def _simulate(regions: Sequence[Sequence[str]], model: str, iterations: int = 1) -> list[float]:
    """Each region's cycles an instruction. The few instructions that the model lacks count as average ones."""
    bodies = [[part for line in region for part in _for_simulation(line)] for region in regions]
    text = "".join("\n".join(["# LLVM-MCA-BEGIN", *body, "# LLVM-MCA-END\n"]) for body in bodies)
    options = ["-mtriple=aarch64", f"-mcpu={model}", f"-iterations={iterations}", "-all-views=false", "-summary-view"]
    report = run_llvm("llvm-mca", [*options, "-skip-unsupported-instructions=lack-sched"], text)
    totals = re.findall(r"Instructions:\s+(\d+)\s+Total Cycles:\s+(\d+)", report)
    return [
        int(cycles) / int(simulated) * len(body) / len(region)
        for region, body, (simulated, cycles) in zip(regions, bodies, totals, strict=True)
    ]


def cycles_per_instruction(trace: Trace, model: str) -> tuple[float, float]:
    """The mean over a systematic sample of the windows, and its relative standard error."""
    rates: dict[int, float] = {}
    stride = 1 << max((len(trace.windows) // FIRST_SAMPLE).bit_length() - 1, 0)
    while True:
        sample = range(0, len(trace.windows), stride)
        new = [index for index in sample if index not in rates]
        regions = [[line for block in trace.windows[index] for line in block.code] for index in new]
        rates.update(zip(new, _simulate(regions, model), strict=True))
        ordered = [rates[index] for index in sample]
        mean = statistics.fmean(ordered)
        # By successive differences: a systematic sample does not suffer from the variance between long layers.
        squares = sum((a - b) ** 2 for a, b in itertools.pairwise(ordered))
        error = (squares / (2 * len(ordered) * (len(ordered) - 1))) ** 0.5 / mean if len(ordered) > 1 else 1.0
        if error <= SAMPLING_ERROR or stride == 1:
            return mean, error
        stride //= 2


def describe_hottest(trace: Trace, model: str | None, count: int) -> Iterator[str]:
    """The blocks that run the most instructions. Those with equal mixes count as one, since layers repeat a loop."""
    alike: dict[frozenset[tuple[str, int]], list[Block]] = defaultdict(list)
    for block in trace.blocks:
        alike[frozenset(Counter(map(kind_of, block.code)).items())].append(block)
    weights = Counter({mix: sum(x.executions * len(x.code) for x in blocks) for mix, blocks in alike.items()})
    for mix, weight in weights.most_common(count):
        block = max(alike[mix], key=lambda x: x.executions)
        kinds = ", ".join(f"{number} {kind}" for kind, number in Counter(dict(mix)).most_common())
        title = f"{weight / weights.total():.0%} of the instructions, as at {block.address:#x}: {kinds}"
        if model:
            (rate,) = _simulate([block.code], model, LOOP_ITERATIONS)
            title += f"; an estimated {rate * len(block.code):.1f} cycles a turn"
        yield "\n    ".join([title, *block.code])
