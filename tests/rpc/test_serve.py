import contextlib
import json
import signal
import socket
import struct
import subprocess

import numpy as np
import onnx
import psutil
import pytest
import tvm.rpc
from oracle import Net, assert_close, oracle, residual_block
from rpc.servers import COMMAND, Server, free_port, is_alive, tracked, wait_for
from tvm.rpc.tracker import Tracker
from typer.testing import CliRunner

import tvm_acl_fusion as acl
from tvm_acl_fusion.cli.app import app
from tvm_acl_fusion.rpc import channel, connection
from tvm_acl_fusion.rpc import server as server_module
from tvm_acl_fusion.rpc.connection import Endpoint
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.rpc.tracker import query_tracker


@pytest.fixture(scope="module")
def server():
    with Server() as started:
        yield started


def connect(address, key=None):
    return contextlib.closing(Endpoint.parse(address, None, key).connect())


def answers(address):
    with connect(address) as device:
        return device.hardware(False, None).is_this_machine


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_it_listens_on_loopback_alone(server):
    listening = [c.laddr for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert [tuple(address) for address in listening] == [("127.0.0.1", server.port)]
    assert server.greeting == f"Serving on 127.0.0.1:{server.port}\n"


def test_another_address_gets_a_warning(monkeypatch):
    class Everywhere:  # so that the test opens no such port
        def getsockname(self):
            return "0.0.0.0", 9090

    def say(line):
        raise SystemExit(line)

    monkeypatch.setattr(server_module, "_open_port", lambda bind, port: Everywhere())
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    with pytest.raises(SystemExit, match=r"0\.0\.0\.0:9090 is open to the network.*unencrypted"):
        server_module.serve("0.0.0.0", 9090, None, "", say)


def test_run_uploads_checks_and_profiles(server, target, tmp_path):
    model, feeds = residual_block(declared=(1, 3, "height", "width"))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=np.asfortranarray(feeds["x"]))
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", "--trace", tmp_path / "t.json"]
    text = run("run", tmp_path / "m.onnx", "--target", target, "--rpc", server.address, "--check", "--profile", *files)
    assert "matches ONNX Runtime" in text
    assert f"at the server at {server.address}" in text
    assert_close(np.load(tmp_path / "out.npz")[model.graph.output[0].name], oracle(model, feeds)[0])
    assert any(
        event["name"].startswith("conv2d") for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    )


def test_names_and_types_survive_the_trip(server):
    net = Net()
    x, flags = net.input(2, 0, name="$blob"), net.input(value=np.array(True), name='a "b"\n')
    model = net.model(net.Relu(x), net.Cast(flags, to=onnx.TensorProto.INT64))
    with connect(server.address) as device:
        remote = RemoteModel(device, acl.compile(model), None, None)
        for actual, expected in zip(remote.run(net.feeds).values(), oracle(model, net.feeds), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        with pytest.raises(acl.InputError, match="must have the shape"):
            remote.run(net.feeds | {"$blob": np.zeros(3, np.float32)})


def test_errors_on_the_device_arrive_by_name(server, monkeypatch):
    with connect(server.address) as device:
        with pytest.raises(acl.TargetError, match=r"on the server at .* there is no OpenCL device 'nonesuch'"):
            device.hardware(True, "nonesuch")
        with pytest.raises(acl.TargetError, match="compiled for aarch64"):
            RemoteModel(device, acl.compile(residual_block()[0], "cortex-a76"), None, None)
    monkeypatch.setattr(channel, "PROTOCOL", 99)
    with pytest.raises(acl.RpcError, match="protocol version 5, and the client 99"):
        connect(server.address)


@pytest.mark.parametrize(
    "noise",
    [b"", b"GET / HTTP/1.0\r\n\r\n", struct.pack("<ii", 0xFF271, 0), struct.pack("<ii", 0xFF271, 7) + b"client:junk"],
)
def test_it_outlives_a_peer_that_is_no_client(server, noise):
    with socket.create_connection(("127.0.0.1", server.port)) as peer:
        peer.sendall(noise)
        if noise:
            peer.close()
        assert answers(server.address)


def test_it_outlives_the_folder_that_it_started_in(tmp_path):
    with contextlib.chdir(tmp_path):
        started = Server()
    with started:
        tmp_path.rmdir()
        assert answers(started.address)


def test_it_outlives_the_death_of_a_clients_process(server):
    with connect(server.address) as device:
        (child,) = server.children()
        child.kill()
        with pytest.raises(acl.RpcError, match="lost the server"):
            wait_for(lambda: not device.hardware(False, None))
    assert answers(server.address)
    wait_for(lambda: not server.children() and not [*server.folder.iterdir()])


def test_it_names_a_temporary_folder_that_it_cannot_use():
    with Server() as started:
        assert answers(started.address)
        wait_for(lambda: not [*started.folder.iterdir()])
        started.folder.rmdir()
        with pytest.raises(acl.RpcError, match=r"temporary folder: .*No such file"):
            answers(started.address)
        started.folder.mkdir()
        assert answers(started.address)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_listening_after_it_ends(how):
    with Server() as ending, connect(ending.address):
        family = psutil.Process(ending.process.pid).children(recursive=True)
        assert len(family) == 1
        ending.process.send_signal(how)
        ending.process.wait(60)

        wait_for(lambda: not any(map(is_alive, family)))
        with pytest.raises(acl.RpcError, match="Connection refused"):
            answers(ending.address)


def test_connecting_names_the_cause(server, monkeypatch):
    with pytest.raises(acl.RpcError, match=r"cannot reach the server at 127\.0\.0\.1:\d+: Connection refused"):
        answers(f"127.0.0.1:{free_port()}")
    with pytest.raises(acl.RpcError, match=r"cannot reach the tracker .*: Connection refused"):
        Endpoint.parse(None, f"127.0.0.1:{free_port()}", "board").connect()
    with pytest.raises(acl.RpcError, match="does not answer as a tracker does"):
        Endpoint.parse(None, server.address, "board").connect()
    with pytest.raises(acl.RpcError, match="with the key 'other': it has another key"):
        connect(server.address, "other")
    with connect(server.address), monkeypatch.context() as patch:
        patch.setattr(connection, "CONNECT_SECONDS", 0.5)
        with pytest.raises(acl.RpcError, match="busy with another client"):
            answers(server.address)
    assert answers(server.address)


def test_a_plain_tvm_server_is_named():
    plain = tvm.rpc.Server("127.0.0.1", port := free_port(), port + 50, silent=True)
    try:
        with pytest.raises(acl.RpcError, match="plain TVM server"):
            answers(f"127.0.0.1:{plain.port}")
    finally:
        plain.terminate()


def test_a_tracker_lends_its_device_and_names_its_keys(tmp_path):
    onnx.save(model := residual_block()[0], tmp_path / "m.onnx")
    acl.compile(model).save(tmp_path / "m.so")
    with tracked(1) as (tracker, _):
        with pytest.raises(acl.RpcError, match="no device with the key 'phone'; its keys are board"):
            acl.tune(model, records=tmp_path / "r.jsonl", tracker=tracker, key="phone")
        text = run("run", tmp_path / "m.so", "--tracker", tracker, "--key", "board", "--against", tmp_path / "m.onnx")
    assert "matches ONNX Runtime" in text
    assert not (tmp_path / "r.jsonl").exists()


def test_a_tracker_shows_which_devices_are_free():
    with tracked(2) as (tracker, servers):
        endpoint = Endpoint.parse(None, tracker, "board")
        with contextlib.closing(endpoint.connect()) as first, contextlib.closing(endpoint.connect()) as second:
            assert {str(first.address), str(second.address)} == {server.address for server in servers}
            wait_for(lambda: query_tracker(endpoint.tracker).free["board"] == 0)
            assert endpoint.count() == 2
            with pytest.raises(acl.RpcError, match="no other device"):
                endpoint.connect([first, second])
        wait_for(lambda: query_tracker(endpoint.tracker).free["board"] == 2)


def test_it_joins_a_tracker_that_restarts():
    with contextlib.ExitStack() as stack:
        first = Tracker("127.0.0.1", port := free_port(), port + 1, silent=True)
        stack.callback(first.terminate)
        stack.enter_context(Server("--tracker", f"127.0.0.1:{port}", "--key", "board"))
        endpoint = Endpoint.parse(None, f"127.0.0.1:{port}", "board")
        wait_for(lambda: query_tracker(endpoint.tracker).servers)
        first.terminate()
        stack.callback(Tracker("127.0.0.1", port, port + 1, silent=True).terminate)
        wait_for(lambda: query_tracker(endpoint.tracker).free["board"] == 1)
        with contextlib.closing(endpoint.connect()) as device:
            assert device.hardware(False, None).is_this_machine


def test_serve_refuses_what_cannot_work(server):
    for arguments, cause in [
        ((server.port, None, ""), "Address already in use"),
        ((70000, None, ""), "from 0 to 65535"),
        ((0, f"127.0.0.1:{free_port()}", "board"), "cannot reach the tracker"),
        ((0, "127.0.0.1:1", ""), "needs a key"),
        ((0, None, "two words"), "no blanks"),
    ]:
        with pytest.raises(acl.Error, match=cause):
            server_module.serve("127.0.0.1", *arguments, print)
    done = subprocess.run([*COMMAND, "serve", "--port", str(server.port)], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("board", None, None), "HOST:PORT"),
        (("board:0", None, None), "HOST:PORT"),
        (("", None, None), "HOST:PORT"),
        (("a:1", "b:2", "k"), "not both"),
        ((None, "b:2", None), "needs a key"),
        ((None, None, "k"), "goes with the address"),
        ((None, None, None, "s"), "a secret goes with the address"),
        (("a:1", None, None, " "), "string that is not empty"),
        (("a:1", None, None, b"s"), "string that is not empty"),
    ],
)
def test_bad_addresses(arguments, cause):
    with pytest.raises(acl.InputError, match=cause):
        Endpoint.parse(*arguments)
