"""The settings of one compilation, whatever its entry point."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm_acl_fusion.compiler.targets import Machine, TargetLike, resolve
from tvm_acl_fusion.hardware.description import Hardware
from tvm_acl_fusion.precision import check_precision, node_names
from tvm_acl_fusion.records.database import BestConfigs, load_best_configs
from tvm_acl_fusion.records.record_file import RecordsPath
from tvm_acl_fusion.runtime.files import is_debugging
from tvm_acl_fusion.schedules.ops.dots import FLOAT16

Progress = Callable[[str], object]


def quietly(step: str) -> None:
    """A `Progress` that shows nothing."""


@dataclass(frozen=True)
class Options:
    """Its `repr` holds all that changes the compiled model."""

    machine: Machine
    precision: str | None = None  # with None, no tensor is narrower than the model declares it
    best_configs: BestConfigs = field(default_factory=BestConfigs)
    typical_shapes: Mapping[str, Sequence[int | None]] | None = None  # of inputs with free dimensions
    keep_fp32: tuple[str, ...] = ()  # nodes whose groups the precision does not narrow
    fuse: bool = True  # without fusion, each operator has a kernel of its own
    progress: Progress = field(default=quietly, repr=False)
    debug: bool = field(default_factory=is_debugging, repr=False)


def resolve_options(
    target: TargetLike,
    host: TargetLike | None = None,
    device: int | str | None = None,
    precision: str | None = None,
    records: RecordsPath | None = None,
    progress: Progress = quietly,
    hardware: Hardware | None = None,
    typical_shapes: Mapping[str, Sequence[int | None]] | None = None,
    keep_fp32: Iterable[str] = (),
) -> Options:
    """Checks and resolves the arguments that the public entry points share."""
    check_precision(precision)
    machine = resolve(target, host, device, hardware)
    if precision == "fp16-fast" and FLOAT16 not in machine.device_spec.dots:
        precision = "fp16"
    best_configs = load_best_configs(records, machine.name, machine.device, machine.device_spec)
    return Options(machine, precision, best_configs, typical_shapes or None, node_names(keep_fp32), progress=progress)
