"""Candidates, servers, connections and tuners that fail."""

import contextlib
import signal
import subprocess

import onnx
import psutil
import pytest
from oracle import computing, residual_block
from rpc.servers import COMMAND, Relay, Server, free_port, is_alive, tracked, wait_for
from tuning import faults
from tuning.jobs import BUDGET, check_tuned, lines, m0_by_status, one_conv, only_m0

import tvm_acl_fusion as acl
from tvm_acl_fusion.records import record_file
from tvm_acl_fusion.rpc import connection
from tvm_acl_fusion.rpc.connection import Connection
from tvm_acl_fusion.tuning import builder, pool, runner


@pytest.fixture(scope="module")
def server():
    with Server() as started:
        yield started
        assert started.process.poll() is None


@pytest.fixture
def target():
    """Connections and processes fail alike on every target."""
    return "cpu"


def notes(path):
    return {line["choices"][0]["config"]["m0"]: line["note"] for line in lines(path) if line["status"] == "failed"}


def quick_limit(monkeypatch, seconds, is_doomed):
    """Shortens only the measurements that are bound to hang, so that a slow machine fails no other."""
    call = Connection.call

    def call_briefly(self, name, *limit, **arguments):
        return call(self, name, *([seconds] if name == "measure" and is_doomed(arguments) else limit), **arguments)

    monkeypatch.setattr(Connection, "call", call_briefly)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_bad_candidates_are_logged_and_dropped(server, target, tmp_path, monkeypatch, caplog):
    bad = {
        faults.UNBUILDABLE: "does not build: no schedule",
        faults.CRASHES: "its process died",
        faults.HANGS: "no answer came",
        faults.WRONG: "wrong values",
    }
    if target == "opencl":
        bad[faults.REFUSED_BY_THE_DRIVER] = "no room"
    only_m0(monkeypatch, *bad, faults.HONEST)
    monkeypatch.setattr(builder, "build", faults.build_faulty)
    hanging, program_of = [], runner.program_of

    def note_hanging(workload, library, tolerance):
        if workload.groups[0].config.m0 == faults.HANGS:
            hanging.append(library)
        return program_of(workload, library, tolerance)

    monkeypatch.setattr(runner, "program_of", note_hanging)
    quick_limit(monkeypatch, 2, lambda request: any(program.library in hanging for program in request["programs"]))
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    result = acl.tune(model, target, path, BUDGET, server.address)
    assert (result.tried, result.failed) == (len(bad) + 1, len(bad))
    assert notes(path).keys() == bad.keys()
    for m0, cause in bad.items():
        assert cause in notes(path)[m0]
        assert any(f"m0={m0} " in message and cause in message for message in caplog.messages)
    assert computing(check_tuned(model, feeds, target, path))[0]["config"]["m0"] in (8, faults.HONEST)


def test_the_builder_and_the_local_worker_may_die(target, tmp_path, monkeypatch):
    only_m0(monkeypatch, faults.CRASHES_THE_COMPILER, faults.HANGS_THE_COMPILER, faults.CRASHES, faults.HONEST)
    monkeypatch.setattr(builder, "build", faults.build_faulty)
    call = builder.Worker.call

    def call_briefly(self, limit, function, *given):
        is_doomed = function is faults.build_faulty and given[0][-1].config.m0 == faults.HANGS_THE_COMPILER
        return call(self, 0.5 if is_doomed else limit, function, *given)

    monkeypatch.setattr(builder.Worker, "call", call_briefly)
    path, before = tmp_path / "r.jsonl", set(psutil.Process().children())
    assert acl.tune(one_conv()[0], target, path, BUDGET).failed == 3
    assert notes(path) == {
        faults.CRASHES_THE_COMPILER: "it does not build: the worker process died",
        faults.HANGS_THE_COMPILER: "it does not build: no answer came in 0 s",
        faults.CRASHES: "it crashes or hangs: lost the local worker: the worker process died",
    }
    assert set(psutil.Process().children()) <= before


def test_a_stored_winner_that_has_gone_wrong_is_dropped(server, target, tmp_path, monkeypatch):
    (model, feeds), path = one_conv(), tmp_path / "r.jsonl"
    only_m0(monkeypatch, faults.HONEST)
    acl.tune(model, target, path, BUDGET, server.address)
    default = path.read_text().splitlines()[0]
    with path.open("a") as file:
        print(default.replace('"m0": 8', f'"m0": {faults.WRONG}').replace('"ratio": 1.0', '"ratio": 0.001'), file=file)
    monkeypatch.setattr(builder, "build", faults.build_faulty)
    acl.tune(model, target, path, BUDGET, server.address)
    assert m0_by_status(path, "failed") == [faults.WRONG]
    assert computing(check_tuned(model, feeds, target, path))[0]["config"]["m0"] != faults.WRONG


@pytest.fixture
def after_the_first_batch(monkeypatch):
    """Takes a function, to call once when there are records and two candidates are left."""
    only_m0(monkeypatch, 1, 2, 3)
    monkeypatch.setattr(runner.Runner, "batch_size", lambda self, task: 1)
    append, waiting = record_file.append, []

    def append_and_act(path, entries):
        append(path, entries)
        if entries and waiting:
            waiting.pop()()

    monkeypatch.setattr(record_file, "append", append_and_act)
    return waiting.append


@pytest.mark.parametrize("silently", [False, True])
def test_a_cut_connection_costs_nothing(server, after_the_first_batch, silently, target, tmp_path, monkeypatch):
    with Relay(server.port) as relay:
        monkeypatch.setattr(connection, "_GRACE_SECONDS", 0.5)
        quick_limit(monkeypatch, 0.5, lambda request: relay._trigger)
        after_the_first_batch(lambda: relay.cut_at(b'"measure"', silently))
        result = acl.tune(one_conv()[0], target, tmp_path / "r.jsonl", BUDGET, relay.address)
    assert (relay.cuts, result.tried, result.failed) == (1, 3, 0)


def test_a_server_may_restart(after_the_first_batch, target, tmp_path):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Server())

        def restart():
            family = psutil.Process(first.process.pid).children(recursive=True)
            first.process.kill()
            wait_for(lambda: not any(map(is_alive, family)))
            stack.enter_context(Server(port=first.port))

        after_the_first_batch(restart)
        result = acl.tune(one_conv()[0], target, tmp_path / "r.jsonl", BUDGET, first.address)
        assert first.process.poll() is not None
    assert (result.tried, result.failed) == (3, 0)


def test_a_server_that_stays_dead_loses_no_record(server, after_the_first_batch, target, tmp_path, monkeypatch):
    model, path = one_conv()[0], tmp_path / "r.jsonl"
    with Server() as dying, monkeypatch.context() as patch:
        patch.setattr(pool, "RECONNECT_SECONDS", 0.5)
        after_the_first_batch(lambda: (dying.process.terminate(), dying.process.wait()))
        with pytest.raises(acl.RpcError, match=r"Connection refused\. The finished records are saved"):
            acl.tune(model, target, path, BUDGET, dying.address)
    assert (len(lines(path)), notes(path)) == (2, {})
    acl.tune(model, target, path, BUDGET, server.address)
    # A candidate is tried once, but a later measurement may still make it the best.
    tried = m0_by_status(path, "tried")
    assert {*tried, *m0_by_status(path, "kept")} - {8} == {1, 2, 3} and len(tried) == len(set(tried))


def test_two_tuners_on_one_file_end_by_ctrl_c_and_by_kill(server, target, tmp_path):
    model, path = residual_block()[0], tmp_path / "r.jsonl"
    onnx.save(model, tmp_path / "m.onnx")
    onnx.save(one_conv()[0], tmp_path / "other.onnx")
    options = ["--target", target, "--records", path, "--budget", "3000"]
    with contextlib.ExitStack() as stack:
        remote, local = (
            stack.enter_context(
                subprocess.Popen([*COMMAND, "tune", *more, *options], stderr=subprocess.PIPE, text=True)
            )
            for more in ([tmp_path / "m.onnx", "--rpc", server.address], [tmp_path / "other.onnx"])
        )
        stack.callback(lambda: (remote.kill(), local.kill()))
        wait_for(lambda: {"float32[16, 3, 3, 8]"} < {line["problems"][0]["inputs"][1] for line in lines(path)})
        finished = lines(path)
        family = [child for tuner in (remote, local) for child in psutil.Process(tuner.pid).children()]
        remote.kill()
        local.send_signal(signal.SIGINT)
        said = local.communicate(timeout=120)[1]
        assert (local.returncode, "Traceback" in said, "run this again to resume" in said) == (130, False, True)
        wait_for(lambda: not any(map(is_alive, family)))
    assert lines(path)[: len(finished)] == finished
    assert not notes(path)

    with path.open("a") as file:
        file.write('{"version": 1, "status": "kep')
    known = len(record_file.read(path))
    assert acl.tune(model, target, path, 0.01, server.address).tried
    assert len(record_file.read(path)) > known
    assert acl.compile(model, target, records=path).plan["records"]["applied"]


def test_an_unreachable_address_or_unknown_key_is_named(target, tmp_path):
    model, path = one_conv()[0], tmp_path / "r.jsonl"
    with pytest.raises(acl.RpcError, match=r"cannot reach the server at .*: Connection refused"):
        acl.tune(model, target, path, BUDGET, f"127.0.0.1:{free_port()}")
    with tracked(0) as (tracker, _), pytest.raises(acl.RpcError, match="no device with the key 'phone'"):
        acl.tune(model, target, path, BUDGET, tracker=tracker, key="phone")
    assert not path.exists()
