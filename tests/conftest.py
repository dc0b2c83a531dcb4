import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Before tvm is imported, because the OpenCL runtime reads it once. Tests never touch the user's caches.
_CACHE = tempfile.mkdtemp(prefix="tvm-acl-fusion-tests-")
os.environ["TVM_ACL_FUSION_CACHE"] = _CACHE
os.environ["POCL_CACHE_DIR"] = os.path.join(_CACHE, "pocl")
# PoCL would compile each kernel a second time for its work-group size.
os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(params=["cpu", "opencl"])
def target(request):
    return request.param
