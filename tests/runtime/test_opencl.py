import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tvm
from oracle import Net, run_python

import tvm_acl_fusion as acl
from tvm_acl_fusion.runtime.opencl.devices import find_device

RUN = """
    import tvm_acl_fusion as acl
    from oracle import check, residual_block
    try:
        check(*residual_block(size=20), {target!r})
        print("right")
    except acl.TargetError as error:
        print(error)
"""


def test_devices_by_index_or_name():
    device = find_device()
    assert find_device(0) == find_device("0") == find_device(device.name[:6].upper()) == device


def test_no_device(tmp_path):
    assert "no OpenCL device was found; install" in run_python(
        RUN.format(target="opencl"), OCL_ICD_VENDORS=str(tmp_path)
    )


@pytest.mark.parametrize(
    ("target", "outcome"), [("opencl", "right"), ("mali-g710", "right"), ("nvidia", "allows it 16; compile for")]
)
def test_a_low_work_group_limit(target, outcome):
    assert outcome in run_python(RUN.format(target=target), POCL_MAX_WORK_GROUP_SIZE="16")


@pytest.fixture(scope="module")
def strict_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "strict.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("strict_driver.c")], check=True)
    return f"{library} libOpenCL.so.1"


@pytest.mark.parametrize(
    ("quirk", "target", "outcome"),
    [
        ("short axis", "opencl", "right"),
        ("short axis", "mali-g710", "right"),
        ("short axis", "nvidia", "allows it 16; compile for"),
        ("unavailable", "opencl", "no OpenCL device was found"),
        ("no compiler", "opencl", "no OpenCL device was found"),
        ("late failure", "opencl", "the device is out of memory"),
    ],
)
def test_what_the_specification_allows_a_driver(strict_driver, quirk, target, outcome):
    assert outcome in run_python(RUN.format(target=target), LD_PRELOAD=strict_driver, QUIRK=quirk)


@pytest.mark.parametrize(
    ("target", "outcome"), [("opencl", "right"), ("nvidia", "of local memory where the device has 256; compile for")]
)
def test_little_local_memory(target, outcome):
    command = ["oclgrind", "--local-mem-size", "256", sys.executable, "-c", textwrap.dedent(RUN.format(target=target))]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=200)
    assert outcome in done.stdout, done.stderr


@pytest.mark.parametrize(("quirk", "target"), [("arm gpu", "mali"), ("arm cpu", "generic-gpu")])
def test_the_vendor_chooses_the_target_of_a_gpu(strict_driver, quirk, target):
    code = """
        from tvm_acl_fusion.compiler.targets import resolve
        print(resolve("opencl").name)
    """
    assert run_python(code, LD_PRELOAD=strict_driver, QUIRK=quirk) == f"{target}\n"


@pytest.mark.parametrize(
    ("quirk", "calls"),
    [("own memory", {"image": 2, "read": 1, "write": 3}), ("small images", {"image": 1}), ("no images", {})],
)
def test_images_and_mapping_follow_the_device(strict_driver, quirk, calls):
    """The first conv's image has nine rows, and the second's has one. The output is large enough to stay mapped."""
    code = """
        from oracle import Net
        net = Net()
        x = net.conv(net.input(1, 3, 40, 40), 3, 8, bias=False)
        net.check(net.conv(x, 8, 8, kernel=1, bias=False), target="mali-g610")
    """
    assert Counter(run_python(code, LD_PRELOAD=strict_driver, QUIRK=quirk, TELL="1").split()) == calls


def test_a_mapped_output_is_the_callers_own():
    net = Net()
    session = acl.InferenceSession(net.model(net.Neg(net.input(100, 100))), "opencl")
    x = net.feeds["x"]
    first, second = (session.run(None, {"x": value})[0] for value in (x, x.T))
    assert find_device().shares_host_memory and not first.flags.owndata
    del session
    second += 1
    np.testing.assert_array_equal(first, -x)
    np.testing.assert_array_equal(second, 1 - x.T)


@pytest.mark.parametrize("name", ["cl_arm_integer_dot_product_int8", "cl_arm_integer_dot_product_accumulate_int8"])
def test_arms_dot_product_is_used_where_the_driver_has_it(strict_driver, name, tmp_path):
    code = """
        from kernels import Bench
        bench = Bench()
        (a, x), (b, y) = bench.integers((3, 16), "int8", 0), bench.integers((16, 4), "int8", 0, constant=True)
        bench.graph.add_op_matmul(a, b)
        bench.check("mali-g52", x @ y + 4 * (3 / 256) ** 2, tolerance=1e-7)
        print("right")
    """
    assert run_python(code, LD_PRELOAD=strict_driver, QUIRK=name, TVM_ACL_FUSION_CACHE=str(tmp_path)) == "right\n"


def test_a_file_for_nvidia_is_refused_where_local_memory_is_too_small(strict_driver, tmp_path):
    net = Net()
    compiled = acl.compile(net.model(net.conv(net.input(1, 64, 28, 28), 64, 128)), "nvidia", precision="fp16")
    compiled.save(tmp_path / "model.so")
    kernels = compiled.library.split(b"// Function: ")
    needs = max(16 * sum(map(int, re.findall(rb"__local \w+4 \w+\[(\d+)\];", kernel))) for kernel in kernels)
    code = """
        import numpy as np, tvm_acl_fusion as acl
        try:
            print(acl.InferenceSession("model.so").run(None, {"x": np.zeros((1, 64, 28, 28), "float32")})[0].shape)
        except acl.TargetError as error:
            print(error)
    """
    refusal = f"needs {needs} bytes of local memory where the device has 32768; compile for this device"
    assert refusal in run_python(code, tmp_path, LD_PRELOAD=strict_driver, QUIRK="32 KiB")
    assert run_python(code, tmp_path, LD_PRELOAD=strict_driver, QUIRK="48 KiB") == "(1, 128, 28, 28)\n"


def test_a_device_without_float64(strict_driver):
    code = """
        import numpy as np, tvm_acl_fusion as acl
        from oracle import Net, check, residual_block
        net = Net()
        model = net.model(net.Sqrt(net.input(value=np.ones(4))), net.Relu(net.input(4)))
        for attempt in (lambda: acl.compile(model, "opencl"), lambda: check(model, net.feeds, "mali-g610")):
            try:
                attempt()
            except acl.TargetError as error:
                print(error)
        check(*residual_block(), "opencl")
    """
    compiling, running = run_python(code, LD_PRELOAD=strict_driver, QUIRK="no float64").splitlines()
    assert re.search(r"lacks float64 \(cl_khr_fp64\), which these kernels use: \w*sqrt; convert", compiling)
    assert re.search(r"sqrt\w* uses float64, which this device lacks", running)


@pytest.mark.parametrize("quirk", ["no profiling queue", "no timestamps", "zero timestamps"])
def test_profiling_and_tuning_use_the_host_clock_where_the_driver_has_none(strict_driver, quirk, tmp_path):
    code = """
        import itertools, tvm_acl_fusion as acl
        from oracle import Net
        from tvm_acl_fusion.runtime.profile import profile
        from tvm_acl_fusion.tuning import task
        net = Net()
        model = net.model(net.MaxPool(net.conv(net.input(1, 8, 7, 7), 8, 8), kernel_shape=[6, 6]))
        loaded = acl.InferenceSession(model, "opencl").loaded(net.feeds)
        times = profile(loaded, net.feeds, runs=1)
        kernels = [k["name"] for group in loaded.plan["groups"] for k in group["kernels"] if k["stage"] == "run"]
        assert len(kernels) > 1 and [t.id for t in times if t.id in kernels] == kernels
        assert all(t.seconds > 0 for t in times) and all(a.start < b.start for a, b in itertools.pairwise(times))
        whole = task.search_space
        task.search_space = lambda *given: whole(*given)[:2]
        result = acl.tune(model, "opencl", "records.jsonl", 600)
        print(result.tried > 0, result.failed)
    """
    assert run_python(code, tmp_path, LD_PRELOAD=strict_driver, QUIRK=quirk) == "True 0\n"


def test_binaries_are_cached_and_a_damaged_one_is_built_again(tmp_path):
    def binaries():
        assert run_python(RUN.format(target="opencl"), TVM_ACL_FUSION_CACHE=str(tmp_path)) == "right\n"
        return {path: path.stat().st_ino for path in (tmp_path / "opencl").iterdir()}

    first = binaries()
    damaged = min(first)
    os.truncate(damaged, damaged.stat().st_size - 10)
    second = binaries()
    assert len(first) > 1 and [path for path in first if first[path] != second[path]] == [damaged]


def test_a_build_error_shows_the_compilers_log():
    x = tvm.te.placeholder((4,))
    y = tvm.te.compute((4,), lambda i: tvm.tirx.call_extern("float32", "broken syntax", x[i]))
    schedule = tvm.s_tir.Schedule(tvm.te.create_prim_func([x, y]))
    schedule.bind(schedule.get_loops(schedule.get_sblock("compute"))[0], "threadIdx.x")
    function = tvm.tirx.build(schedule.mod, tvm.target.Target("opencl", "llvm"))
    with pytest.raises(RuntimeError, match=r"(?s)CL_BUILD_PROGRAM_FAILURE.*broken"):
        function(*(tvm.runtime.tensor(np.zeros(4, np.float32), tvm.opencl()) for _ in range(2)))


def test_a_failed_allocation_is_readable():
    with pytest.raises(RuntimeError, match="larger than the device allows"):
        tvm.runtime.empty((1 << 42,), "uint8", tvm.opencl())


def test_child_processes_keep_the_whole_list_of_drivers(tmp_path):
    """With a loader that cuts the list in place, as Khronos's does."""
    (tmp_path / "loader.c").write_text("""
        #include <stdlib.h>
        #include <string.h>
        int clGetPlatformIDs() { strtok(getenv("OCL_ICD_FILENAMES"), ":"); return -1001; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "loader.so", "loader.c"], cwd=tmp_path, check=True)
    code = """
        import os
        from tvm_acl_fusion.runtime.opencl.devices import list_devices
        assert list_devices() == []
        os.system("echo $OCL_ICD_FILENAMES")
    """
    assert (
        run_python(code, LD_PRELOAD=f"{tmp_path}/loader.so libOpenCL.so.1", OCL_ICD_FILENAMES="a.so:b.so")
        == "a.so:b.so\n"
    )
