"""Implements `tune`: profiles the model, searches its tasks, and keeps what makes the whole model faster."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

from tvm_acl_fusion.compiler.model import ModelSource, compile_model, lower_model
from tvm_acl_fusion.compiler.options import Progress, quietly, resolve_options
from tvm_acl_fusion.compiler.targets import Machine, TargetLike, is_gpu, resolve
from tvm_acl_fusion.errors import ConnectionLost, InputError, ModelError, TargetError
from tvm_acl_fusion.frontend import read_model
from tvm_acl_fusion.precision import LIMITS, check_precision
from tvm_acl_fusion.records import record_file
from tvm_acl_fusion.records.database import BestConfigs
from tvm_acl_fusion.records.record_file import Record, RecordsPath, Status, text_of_link
from tvm_acl_fusion.rpc.connection import Endpoint
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled
from tvm_acl_fusion.runtime.metrics import random_inputs
from tvm_acl_fusion.runtime.signature import Shapes
from tvm_acl_fusion.runtime.threads import thread_count
from tvm_acl_fusion.schedules.registry import Choice
from tvm_acl_fusion.tuning.builder import Builder, build_cache_flush
from tvm_acl_fusion.tuning.links import faster_links, link_keys
from tvm_acl_fusion.tuning.model_timing import ModelTiming, time_models
from tvm_acl_fusion.tuning.pool import DevicePool
from tvm_acl_fusion.tuning.runner import Runner
from tvm_acl_fusion.tuning.scheduler import RecordWriter, TaskScheduler
from tvm_acl_fusion.tuning.task import TuningTask, extract_tasks
from tvm_acl_fusion.validation.oracle import error_of, limits

# One kernel differs by about this much between two loads of a model, so less does not overrule a task's result.
_CLEARLY_SLOWER = 1.04
_LEAST_NOISE = 0.01  # the same for a whole model
_MAX_MODEL_CHECKS = 2
_LEAST_GAIN = 1.005  # of the whole model, for which its links change
_LINK_CHECKS = 5  # the time that trying the links takes, in checks of the whole model

log = logging.getLogger(__package__)


@dataclass(frozen=True)
class LayerGain:
    layer: str
    count: int  # of groups with this root
    trials: int  # those of earlier runs included
    choice: str
    before: float  # seconds inside the model, for all of them together
    after: float
    noise: float = 0  # a relative change of this size may be chance


@dataclass(frozen=True)
class TuningResult:
    """Reports a tuning run. `before` and `after` are the model's latency in seconds with the old and new records."""

    target: str
    device: str
    before: float
    after: float
    tried: int
    failed: int
    layers: tuple[LayerGain, ...]
    links: int | None = None  # the new records on which layers share a kernel, or None if it did not try any
    noise: float = 0  # a relative change of this size may be chance
    untried: float = 0  # the share of the model's time in layers that the budget left untried


@dataclass
class TuneContext:
    """Holds a model that is profiled on a device and ready to tune."""

    machine: Machine
    tasks: list[TuningTask]
    runner: Runner
    writer: RecordWriter
    compile: Callable[..., CompiledModel]  # with each task's best so far, and any records of links that it is given
    time: Callable[[Sequence[CompiledModel]], list[ModelTiming]]
    agree: Callable[[ModelTiming, ModelTiming], bool]  # whether their outputs differ by rounding alone
    model: CompiledModel
    timing: ModelTiming
    check_seconds: float  # about what it takes to compile another model and time it against this one
    links: dict[int, str] = field(default_factory=dict)  # from `link_keys`


@contextmanager
def open_context(
    source: ModelSource,
    target: TargetLike,
    records: RecordsPath,
    endpoint: Endpoint,
    *,
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    precision: str | None = None,
    keep_fp32: Iterable[str] = (),
    host: TargetLike | None = None,
    device: int | str | None = None,
    threads: int | None = None,
    timeout: float = 30,
    timing_seconds: float = 2,
    progress: Progress = quietly,
) -> Iterator[TuneContext]:
    record_file.check_path(records)
    known = record_file.read(records) if os.path.exists(records) else []
    progress("Reading the model")
    if isinstance(source, CompiledModel) or is_compiled(source):
        raise InputError("tuning needs the ONNX model, which a compiled file does not hold")
    model = read_model(source)
    with ExitStack() as stack:
        progress("Connecting")
        pool = stack.enter_context(closing(DevicePool(endpoint, is_gpu(target), device)))
        hardware = pool.hardware
        options = resolve_options(target, host, device, precision, None, progress, hardware, typical_shapes, keep_fp32)
        machine = options.machine
        device_name = hardware.name if machine.is_gpu else resolve("cpu", hardware=hardware).name
        lowered, interface = lower_model(model, shapes, options)
        workload, model_precision = lowered.regions[0], str(lowered.options.precision)
        earlier = record_file.by_problem(known, machine.name, device_name)
        tasks, links = extract_tasks(lowered.regions, earlier), link_keys(lowered.regions)
        record_file.append(records, [])  # fails now if it ever will
        builder = stack.enter_context(closing(Builder(machine, timeout)))

        def compile_best(new_links: Sequence[Record] = ()) -> CompiledModel:
            best = {key: earlier.get(key, []) for key in earlier.keys() - {task.key for task in tasks}}
            best |= {x.problems: [x] for x in new_links} | {x.key: list(x.history.latest.values()) for x in tasks}
            return compile_model(model, shapes, replace(options, best_configs=BestConfigs(best, machine.device_spec)))

        def agree(before: ModelTiming, after: ModelTiming) -> bool:
            errors = {name: error_of(after.outputs[name], expected) for name, expected in before.outputs.items()}
            if max(errors.values()) <= LIMITS[model_precision]:  # which spares the oracle's runs
                return True
            allowed = limits(model, model_precision, random_inputs(interface.inputs), before.outputs)
            return all(errors[name] <= allowed[name] for name in errors)

        def time_with_retry(models: Sequence[CompiledModel]) -> list[ModelTiming]:
            def attempt() -> list[ModelTiming]:
                with pool.acquire() as connection:
                    return time_models(connection, models, tasks, device, threads, timing_seconds)

            progress("Timing the whole model")
            try:
                return attempt()
            except ConnectionLost as error:
                log.warning("%s; trying again", error)
                return attempt()

        start = time.monotonic()
        compiled = compile_best()
        compiled_at = time.monotonic()
        (timing,) = time_with_retry([compiled])
        check_seconds = compiled_at - start + 2 * (time.monotonic() - compiled_at)
        for task, seconds in timing.tasks.items():
            task.seconds = seconds
        measurer_arguments = {
            "opencl": hardware.opencl and hardware.opencl.index,
            "threads": threads,
            "cache_flush": build_cache_flush(workload, machine),
            "launch_seconds": timing.launch_seconds,
        }
        runner = Runner(pool, builder, measurer_arguments, timeout, model_precision)
        writer = RecordWriter(records, machine.name, device_name)
        yield TuneContext(
            machine, tasks, runner, writer, compile_best, time_with_retry, agree, compiled, timing, check_seconds, links
        )


def _withdraw(writer: RecordWriter, initial: dict[TuningTask, Choice], tasks: list[TuningTask], reason: str) -> None:
    """Withdraws records until each task's best choice is its initial one again."""
    for task in tasks:
        while task.best not in (initial[task], task.default):
            writer.write(task, [writer.record(task, task.best, Status.WITHDRAWN, note=reason)])
        if task.best != initial[task] and initial[task] in task.history.kept():  # the default had overtaken it
            writer.write(task, [writer.record(task, task.default, Status.WITHDRAWN, note=reason)])


def _slower(tasks: list[TuningTask], before: ModelTiming, after: ModelTiming, factor: float) -> list[TuningTask]:
    return [task for task in tasks if after.tasks[task] > before.tasks[task] * factor]


def _clearly_slower(
    context: TuneContext, tuned: CompiledModel, tasks: list[TuningTask], before: ModelTiming, after: ModelTiming
) -> list[TuningTask]:
    """Returns the tasks that are clearly slower in both load orders, since the weights' addresses affect speed."""
    if suspects := _slower(tasks, before, after, _CLEARLY_SLOWER):
        after, before = context.time([tuned, context.model])
    return _slower(suspects, before, after, _CLEARLY_SLOWER)


def _check_model(
    context: TuneContext, initial: dict[TuningTask, Choice], deadline: float
) -> tuple[ModelTiming, ModelTiming]:
    """Withdraws the new choices that do not help inside the model. Returns its timings before and after tuning."""
    before, reason = context.timing, "the whole model is no faster with it"
    for check in range(1, _MAX_MODEL_CHECKS + 1):
        if not (changed := [task for task in context.tasks if task.best != initial[task]]):
            return before, before
        try:
            tuned = context.compile()
            before, after = context.time([context.model, tuned])
            if not context.agree(before, after):
                reason = "the whole model's outputs change with it"
                break
            can_recheck = check < _MAX_MODEL_CHECKS and time.monotonic() + 1.5 * context.check_seconds <= deadline
            if after.seconds >= before.seconds:
                slower = _slower(changed, before, after, 1)
            elif not can_recheck or not (slower := _clearly_slower(context, tuned, changed, before, after)):
                return before, after
        except (ConnectionLost, ModelError, TargetError) as error:
            reason = f"the whole model fails with it: {error}"
            break
        _withdraw(context.writer, initial, slower, "it is slower inside the model")
    _withdraw(context.writer, initial, changed, reason)
    log.warning("Withdrew every new choice: %s", reason.replace("with it", "with them"))
    return before, before


def _tune_links(context: TuneContext) -> tuple[int, float]:
    """Tries every link fused and none, and keeps the pieces that make the whole model faster.

    Returns the number of records that it kept, and the model's time with them over its time without.
    """
    writer, keys = context.writer, context.links

    def record(key: str, fused: bool, ratio: float) -> Record:
        return Record(Status.KEPT, writer.target, writer.device, key, text_of_link(fused), float(f"{ratio:.4g}"))

    try:
        trials = [[record(key, fused, 1) for key in keys.values()] for fused in (False, True)]
        models = [context.compile(links) for links in ([], *trials)]
        current, *others = zip(models, context.time(models), strict=True)
        if not (kept := [record(key, *gain) for key, gain in faster_links(current, others, keys).items()]):
            return 0, 1
        before, after = context.time([models[0], context.compile(kept)])
    except (ConnectionLost, ModelError, TargetError) as error:
        log.warning("Left the fusion of layers as it is, because a trial failed: %s", error)
        return 0, 1
    if after.seconds * _LEAST_GAIN >= before.seconds or not context.agree(before, after):
        return 0, 1
    record_file.append(writer.path, kept)
    return len(kept), after.seconds / before.seconds


def _check_seconds(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 < value < 1e7:
        raise InputError(f"the {name} must be a number of seconds above 0, not {value!r}")


def tune(
    model: ModelSource,
    target: TargetLike = "cpu",
    records: RecordsPath = "records.jsonl",
    budget: float = 300,
    rpc: str | None = None,
    *,
    tracker: str | None = None,
    key: str | None = None,
    secret: str | None = None,
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    precision: str | None = None,
    keep_fp32: Iterable[str] = (),
    host: TargetLike | None = None,
    device: int | str | None = None,
    threads: int | None = None,
    timeout: float = 30,
    progress: Progress = quietly,
) -> TuningResult:
    """Tunes an ONNX model for about `budget` seconds in all, and adds to the file `records`, from which it resumes.

    It measures on the server at `rpc` (HOST:PORT), on all the devices that `tracker` has under `key`, or else in a
    local worker process. The targets `cpu` and `opencl`, `device` and `threads` refer to the machine that measures.
    `secret` is the servers' secret; by default, that of the variable TVM_ACL_FUSION_SECRET or of this account's file.
    A build or a measurement that takes more than `timeout` seconds counts as a hang.
    Dimensions that `shapes` leaves free are measured at `typical_shapes`.
    """
    _check_seconds("budget", budget)
    _check_seconds("timeout", timeout)
    check_precision(precision)
    thread_count(threads)
    deadline, endpoint = time.monotonic() + budget, Endpoint.parse(rpc, tracker, key, secret)
    with open_context(
        model,
        target,
        records,
        endpoint,
        shapes=shapes,
        typical_shapes=typical_shapes,
        precision=precision,
        keep_fp32=keep_fp32,
        host=host,
        device=device,
        threads=threads,
        timeout=timeout,
        timing_seconds=min(budget / 100, 3),
        progress=progress,
    ) as context:
        initial = {task: task.best for task in context.tasks}
        # Time for the last check, and in a long run to confirm it and to check again without those that failed.
        reserve = context.check_seconds * (2.7 if context.check_seconds < budget / 8 else 1.2)
        tries_links = context.links and _LINK_CHECKS * context.check_seconds < budget / 2
        deadline -= _LINK_CHECKS * context.check_seconds if tries_links else 0
        scheduler = TaskScheduler(context.tasks, context.runner, context.writer, deadline - reserve)
        scheduler.run(progress)
        before, after = _check_model(context, initial, deadline)
        links, ratio = _tune_links(context) if tries_links else (None, 1)
    gains = [
        LayerGain(
            str(x),
            len(x.groups),
            x.trials,
            str(x.best),
            before.tasks[x],
            after.tasks[x],
            max(after.task_noise.get(x, 0), _CLEARLY_SLOWER - 1),
        )
        for x in sorted(context.tasks, key=lambda task: -before.tasks[task])
    ]
    writer = context.writer
    seconds = before.seconds, after.seconds * ratio
    untried = sum(before.tasks[x] for x in context.tasks if not (x.is_visited or x.trials)) / before.seconds
    counts, noise = (scheduler.tried, scheduler.failed), max(after.noise, _LEAST_NOISE)
    return TuningResult(writer.target, writer.device, *seconds, *counts, tuple(gains), links, noise, min(untried, 1))
