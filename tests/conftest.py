import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings

# Before tvm is imported, because the OpenCL runtime reads it once. Tests never touch the user's caches.
_CACHE = tempfile.mkdtemp(prefix="tvm-acl-fusion-tests-")
os.environ["TVM_ACL_FUSION_CACHE"] = _CACHE
os.environ["POCL_CACHE_DIR"] = os.path.join(_CACHE, "pocl")
# Nor the user's RPC secret.
os.environ["XDG_STATE_HOME"] = os.path.join(_CACHE, "state")
os.environ.pop("TVM_ACL_FUSION_SECRET", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# PoCL would compile each kernel a second time for its work-group size.
os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"
# Most kernels run once on a few values, so optimising them is most of their time. Set this to "" for the optimiser.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")

# No shrinking: each example compiles a model.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(params=["cpu", "opencl"])
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def compile_without_workers(request, monkeypatch):
    """The tests keep every core busy, so a worker process would only add its start-up. tests/compiler checks them."""
    if request.path.parent.name != "compiler":
        monkeypatch.setattr("tvm_acl_fusion.compiler.objects._MAX_WORKERS", 0)
