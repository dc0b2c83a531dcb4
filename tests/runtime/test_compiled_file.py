import dataclasses
import os
import struct

import numpy as np
import pytest
from oracle import assert_close, oracle, residual_block, run_python

import tvm_acl_fusion as acl
from tvm_acl_fusion.hardware import features


@pytest.fixture(scope="module")
def compiled():
    return acl.compile(residual_block()[0])


@pytest.fixture
def saved(compiled, tmp_path):
    compiled.save(tmp_path / "model.so")
    return tmp_path / "model.so"


def test_it_runs_in_a_fresh_process_with_no_compiler_and_no_onnx(target, tmp_path):
    model, feeds = residual_block()
    acl.compile(model, target).save(tmp_path / "any name.bin")
    np.savez(tmp_path / "x.npz", **feeds)
    code = """
        import sys
        sys.modules["onnx"] = sys.modules["onnxruntime"] = None
        import numpy as np, tvm_acl_fusion as acl
        session = acl.InferenceSession("any name.bin")
        assert [(spec.name, spec.shape) for spec in session.get_inputs()] == [("x", (1, 3, 9, 9))]
        np.save("y.npy", session.run(None, dict(np.load("x.npz")))[0])
        assert "libtvm_compiler" not in open("/proc/self/maps").read()
    """
    run_python(code, cwd=tmp_path, TVM_USE_RUNTIME_LIB="1")
    assert_close(np.load(tmp_path / "y.npy"), oracle(model, feeds)[0])


def test_a_new_model_at_a_loaded_path_is_the_one_that_runs(saved):
    old = acl.InferenceSession(saved)
    model, feeds = residual_block(seed=1, size=7)
    acl.compile(model).save(saved)
    assert_close(acl.InferenceSession(saved).run(None, feeds)[0], oracle(model, feeds)[0])
    saved.write_bytes(b"")  # in place, which would crash a library that was mapped from it
    model, feeds = residual_block()
    assert_close(old.run(None, feeds)[0], oracle(model, feeds)[0])


def test_its_bytes_are_those_of_the_file(compiled, saved):
    assert compiled.to_bytes() == saved.read_bytes()


def test_truncation_and_damage_are_refused_before_loading(saved):
    whole = saved.read_bytes()
    for length in (4, 100, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(acl.ModelError, match="truncated"):
            acl.InferenceSession(saved)
    for position in (5000, len(whole) - 100, len(whole) - 30, len(whole) - 60):
        damaged = bytearray(whole)
        damaged[position] ^= 1
        with pytest.raises(acl.ModelError, match="damaged"):
            acl.InferenceSession(bytes(damaged))


def test_a_newer_format_is_refused_by_name(saved):
    whole = saved.read_bytes()
    assert whole[-20:] == struct.pack("<I", 3) + b"tvm-acl-fusion\n\0"
    saved.write_bytes(whole[:-20] + struct.pack("<I", 4) + whole[-16:])
    with pytest.raises(acl.ModelError, match=r"model\.so has format version 4.*upgrade"):
        acl.InferenceSession(saved)


def test_the_metadata_stays_with_the_model():
    model, _ = residual_block()
    model.producer_name = "pytorch"
    model.metadata_props.add(key="character", value='層\n"')
    for source in (model, acl.compile(model).to_bytes()):
        metadata = acl.InferenceSession(source).get_modelmeta()
        assert (metadata.producer_name, metadata.custom_metadata_map) == ("pytorch", {"character": '層\n"'})


def test_a_failed_save_leaves_the_earlier_file(compiled, saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(acl.Error, match="No space left"):
        dataclasses.replace(compiled, plan={}).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
    with pytest.raises(acl.Error, match="No such file"):
        compiled.save(saved.parent / "missing" / "model.so")


def test_code_for_another_cpu_is_refused(compiled, monkeypatch):
    foreign = dataclasses.replace(compiled.requirements, architecture="riscv64")
    with pytest.raises(acl.TargetError, match=r"compiled for riscv64.*compile the ONNX model again"):
        acl.InferenceSession(dataclasses.replace(compiled, requirements=foreign))
    for_haswell = acl.compile(residual_block()[0], "haswell")
    monkeypatch.setattr(features, "supported", lambda: frozenset(for_haswell.requirements.features) - {"avx2"})
    with pytest.raises(acl.TargetError, match="this CPU lacks avx2"):
        acl.InferenceSession(for_haswell)


def test_settings_that_contradict_the_file_are_refused(saved):
    with pytest.raises(acl.InputError, match="not for opencl"):
        acl.InferenceSession(saved, "opencl")
    with pytest.raises(acl.InputError, match="shapes"):
        acl.InferenceSession(saved, shapes={"x": (1, 3, 5, 5)})
