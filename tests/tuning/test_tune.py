"""Tuning that goes well, and the last check of the whole model."""

import math
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import Net, computing, residual_block
from rpc.servers import Server, tracked
from tuning import faults
from tuning.jobs import BUDGET, check_tuned, first_of_each_method, lines, m0_by_status, one_conv, only_m0

import tvm_acl_fusion as acl
from tvm_acl_fusion.cli.tune import print_gains
from tvm_acl_fusion.compiler import objects
from tvm_acl_fusion.rpc.connection import Connection, Endpoint
from tvm_acl_fusion.schedules.algorithms.gemm import Direct, Gemm, Indirect
from tvm_acl_fusion.schedules.cpu.gemm import CpuTile
from tvm_acl_fusion.schedules.ops.targets import AVX512
from tvm_acl_fusion.schedules.registry import Choice
from tvm_acl_fusion.tuning import builder, runner, tuner
from tvm_acl_fusion.tuning.model_timing import ModelTiming
from tvm_acl_fusion.tuning.scheduler import TaskScheduler
from tvm_acl_fusion.tuning.search import close_candidates, log_slowdowns, propose
from tvm_acl_fusion.tuning.tuner import open_context


def test_through_a_server(target, tmp_path, monkeypatch):
    first_of_each_method(monkeypatch, 1)
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    with Server() as server:
        result = acl.tune(model, target, path, BUDGET, server.address)
    assert (result.tried, result.failed) == (3, 0)
    assert 0 < result.after <= result.before
    assert {line["choices"][0]["method"] for line in lines(path)} == {"direct", "indirect", "gemm", "winograd"}
    assert check_tuned(model, feeds, target, path)["records"]["applied"] == 1


@pytest.mark.parametrize("target", ["cpu"])  # the test of one server covers OpenCL
def test_through_a_tracker_on_two_devices_at_once(target, tmp_path, monkeypatch):
    only_m0(monkeypatch, 1, 2, 4)
    monkeypatch.setattr(runner.Runner, "batch_size", lambda self, task: 1)
    call, both, measuring = Connection.call, threading.Barrier(2, timeout=120), set()

    def call_together(connection, name, *limit, **arguments):
        if name == "measure" and connection not in measuring:
            measuring.add(connection)
            both.wait()
        return call(connection, name, *limit, **arguments)

    monkeypatch.setattr(Connection, "call", call_together)
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    with tracked(2) as (tracker, servers):
        assert acl.tune(model, target, path, BUDGET, tracker=tracker, key="board").tried == 3
        assert len(measuring) == 2
        check_tuned(model, feeds, target, path)

        def kill_one_for_good(connection, name, *limit, **arguments):
            if name == "measure":
                servers[0].process.kill()
            return call(connection, name, *limit, **arguments)

        monkeypatch.setattr(Connection, "call", kill_one_for_good)
        only_m0(monkeypatch, 1, 2, 3, 4, 5)
        assert acl.tune(model, target, path, BUDGET, tracker=tracker, key="board").failed == 0
    assert {line["choices"][0]["config"]["m0"] for line in lines(path)} == {1, 2, 3, 4, 5, 8}


@pytest.fixture
def slow_default(monkeypatch):
    only_m0(monkeypatch, 2, faults.HONEST, 3)
    monkeypatch.setattr(builder, "build", faults.build_slow_but_the_honest)
    monkeypatch.setattr(objects, "generate", faults.slowed(lambda m0: m0 != faults.HONEST))


def test_it_finds_the_winner_and_resumes(slow_default, tmp_path, monkeypatch):
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    result = acl.tune(model, records=path, budget=BUDGET)
    assert m0_by_status(path, "kept") == [8, faults.HONEST]
    assert sorted(m0_by_status(path, "tried")) == [2, 3]
    assert result.after < result.before
    assert computing(check_tuned(model, feeds, "cpu", path))[0]["config"]["m0"] == faults.HONEST

    only_m0(monkeypatch, 2, faults.HONEST, 3, 4)
    known, run, measured = len(lines(path)), runner.Runner.run, []

    def run_and_note(self, task, incumbent, candidates, has_time):
        measured.append([choice.config.m0 for choice in candidates])
        return run(self, task, incumbent, candidates, has_time)

    monkeypatch.setattr(runner.Runner, "run", run_and_note)
    assert "m0=1 " in acl.tune(model, records=path, budget=BUDGET).layers[0].choice
    assert measured[0] == [8, 4]  # the record must beat the default again
    assert [line["choices"][0]["config"]["m0"] for line in lines(path)[known:]] == [4]


@pytest.mark.parametrize(
    ("in_the_model", "why"),
    [
        (faults.slowed(lambda m0: m0 == faults.HONEST), "slower inside the model"),
        (faults.spoiling_the_honest(faults.wrong), "outputs change"),
        (faults.spoiling_the_honest(faults.aborting), "the whole model fails"),
    ],
)
def test_a_winner_that_harms_the_model_is_withdrawn(slow_default, in_the_model, why, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "generate", in_the_model)
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    result = acl.tune(model, records=path, budget=BUDGET)
    assert result.after == result.before
    assert m0_by_status(path, "withdrawn") == [faults.HONEST]
    assert why in lines(path)[-1]["note"]
    assert computing(check_tuned(model, feeds, "cpu", path))[0]["config"]["m0"] == 8


@pytest.mark.parametrize(
    ("as_first", "as_second", "withdrawn"), [(1.02, 1.02, []), (1, 1.1, []), (1.1, 1.1, [faults.HONEST])]
)
def test_noise_in_a_faster_model_withdraws_nothing(slow_default, as_first, as_second, withdrawn, tmp_path, monkeypatch):
    def time_models(connection, models, tasks, *others):
        timings = []
        for model, tuned_seconds in zip(models, (as_first, as_second), strict=False):
            is_tuned = computing(model.plan)[0]["config"]["m0"] == faults.HONEST
            total, seconds = (0.9, tuned_seconds) if is_tuned else (1, 1)
            timings.append(ModelTiming(total, {tasks[0]: seconds}, 0, {"y": np.ones(1)}))
        return timings

    monkeypatch.setattr("tvm_acl_fusion.tuning.tuner.time_models", time_models)
    acl.tune(one_conv()[0], records=tmp_path / "r.jsonl", budget=BUDGET)
    assert m0_by_status(tmp_path / "r.jsonl", "withdrawn") == withdrawn


def test_trials_follow_the_cost_and_end_with_the_budget(tmp_path, monkeypatch):
    model, clock, batches = residual_block()[0], SimpleNamespace(now=0), Counter()

    def run(self, task, incumbent, candidates, has_time):
        clock.now += 10
        batches[task.seconds] += 1
        yield {choice: runner.MeasureResult("", 1, 1) for choice in [incumbent, *candidates]}

    monkeypatch.setattr(runner.Runner, "run", run)
    monkeypatch.setattr(runner.Runner, "batch_size", lambda self, task: 1)
    for module in ("scheduler", "tuner"):
        monkeypatch.setattr(f"tvm_acl_fusion.tuning.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("tvm_acl_fusion.tuning.model_timing.task_seconds", lambda *given: [1, 5, 0.01])
    acl.tune(model, records=tmp_path / "r.jsonl", budget=305)
    assert clock.now == 300
    assert batches[5] >= 4 * batches[1] > 0 == batches[0.01]


def test_the_search_finds_what_the_order_hides():
    def ratio(choice):
        method, config = choice
        return {Direct(): 2, Indirect(): 1.5, Gemm(): 1}[method] * (
            1 + 0.05 * abs(config.m0 - 9) + 0.002 * abs(config.n0 - 48)
        )

    space = [
        Choice(method, CpuTile(m0, n0))
        for method in (Direct(), Indirect(), Gemm())
        for m0 in range(1, 13)
        for n0 in (16, 32, 48, 64)
    ]
    ratios = {space[0]: ratio(space[0])}
    for _ in range(5):
        picks = propose(space, ratios, set(), 6, AVX512)
        assert len(set(picks) - set(ratios)) == 6
        ratios |= {choice: ratio(choice) for choice in picks}
    assert min(ratios.values()) == min(map(ratio, space))


def test_slowdowns_compare_times_within_one_measurement_only():
    a, b, c, hopeless = (Choice(Gemm(), CpuTile(m0, 16)) for m0 in range(1, 5))
    measurements = [{a: 1, b: 1.1, hopeless: 9}, {}, {b: 5, c: 5.05}]
    assert log_slowdowns(measurements) == pytest.approx(
        {a: 0, b: math.log(1.1), c: math.log(1.1 * 1.01), hopeless: 0.25}
    )
    assert close_candidates(measurements) == [a, c, b]  # c is a little behind b, but has fewer measurements


@pytest.mark.parametrize("lucky_measurement", [0, 1, 5])
def test_one_lucky_measurement_does_not_decide(lucky_measurement, tmp_path, monkeypatch):
    only_m0(monkeypatch, 1, 2, 3)
    counts, (model, _), path = Counter(), one_conv(), tmp_path / "r.jsonl"

    def run(self, task, incumbent, candidates, has_time):
        counts.update(choice.config.m0 for choice in [incumbent, *candidates])
        times = {8: 1.1, 1: 1, 2: 1.2, 3: 0.97 if counts[3] == lucky_measurement + 1 else 1.07}
        relative = {choice: times[choice.config.m0] / times[incumbent.config.m0] for choice in [incumbent, *candidates]}
        fastest = min(relative, key=relative.get)
        yield {choice: runner.MeasureResult("", 1, x, choice == fastest != incumbent) for choice, x in relative.items()}

    monkeypatch.setattr(runner.Runner, "run", run)
    with open_context(model, "cpu", path, Endpoint()) as context:
        TaskScheduler(context.tasks, context.runner, context.writer, time.monotonic() + BUDGET).run(lambda step: None)
    assert m0_by_status(path, "kept") == ([8, 1] if lucky_measurement else [8, 3, 1])
    assert computing(acl.compile(model, records=path).plan)[0]["config"]["m0"] == 1


def test_only_close_candidates_are_measured_again_and_not_for_ever(tmp_path, monkeypatch):
    close, hopeless, failing = 1, 2, 3
    only_m0(monkeypatch, close, hopeless, failing)
    counts, times = Counter(), {8: 1, close: 1.02, hopeless: 1.4, failing: 1.01}

    def run(self, task, incumbent, candidates, has_time):
        counts.update(choice.config.m0 for choice in candidates)
        results = {choice: runner.MeasureResult("", 1, times[choice.config.m0]) for choice in [incumbent, *candidates]}
        if counts[failing] > 1:  # only when it is measured again
            results |= {choice: runner.MeasureResult("wrong") for choice in candidates if choice.config.m0 == failing}
        yield results

    monkeypatch.setattr(runner.Runner, "run", run)
    acl.tune(one_conv()[0], records=tmp_path / "r.jsonl", budget=BUDGET)
    assert counts == {close: 9, hopeless: 1, failing: 2}  # its first measurement and eight final rounds


def test_only_the_libraries_of_close_candidates_are_kept(tmp_path, monkeypatch):
    only_m0(monkeypatch, 1, 2)
    times = {8: 1, 1: 1.02, 2: 1.4}
    monkeypatch.setattr(runner, "program_of", lambda workload, *others: workload.groups[0].config)
    monkeypatch.setattr(
        runner.Runner, "_measure", lambda *given: [runner.MeasureResult("", 1, times[x.m0]) for x in given[-1]]
    )
    with open_context(one_conv()[0], "cpu", tmp_path / "r.jsonl", Endpoint()) as context:
        TaskScheduler(context.tasks, context.runner, context.writer, time.monotonic() + BUDGET).run(lambda step: None)
    assert {choice.config.m0 for choice in context.tasks[0].programs} == {8, 1}


def test_a_model_with_nothing_to_tune(tmp_path):
    net = Net()
    result = acl.tune(net.model(net.Sin(net.input(4))), records=tmp_path / "r.jsonl", budget=BUDGET)
    assert (result.layers, result.tried, lines(tmp_path / "r.jsonl")) == ((), 0, [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "budget must be"),
        ({"budget": float("nan")}, "budget must be"),
        ({"timeout": "long"}, "timeout must be"),
        ({"threads": 0}, "threads must be"),
        ({"records": None}, "path of a file"),
        ({"records": "/nonexistent/r.jsonl"}, "cannot write the records"),
        ({"target": "cortex-a76"}, "compiled for aarch64"),
    ],
)
def test_bad_settings(options, cause, tmp_path):
    with pytest.raises(acl.Error, match=cause):
        acl.tune(one_conv()[0], **{"records": tmp_path / "r.jsonl"} | options)


@pytest.mark.parametrize(("after", "untried"), [(0.98, 0.5), (0.9, 0.05)])
def test_a_gain_is_reported_only_beyond_the_noise(after, untried, capsys):
    layer = tuner.LayerGain("conv", 1, 3, "direct", 1, after, 0.04)
    print_gains(tuner.TuningResult("cpu", "cpu", 1, after, 3, 0, (layer,), None, 0.03, untried), "records.jsonl")
    printed = capsys.readouterr().out
    assert printed.count("×") == 2 * (after < 0.95) and ("noise of 3%" in printed) == (after > 0.95)
    assert ("budget was too small: layers that take 50%" in printed) == (untried > 0.1)


def test_the_layers_that_the_budget_left_untried_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner.TaskScheduler, "run", lambda self, progress: None)
    result = acl.tune(one_conv()[0], records=tmp_path / "records.jsonl", budget=1)
    assert 0 < result.untried <= 1 and result.before == result.after
