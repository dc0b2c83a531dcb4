"""Where we keep what can be made again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("TVM_ACL_FUSION_CACHE") or platformdirs.user_cache_path("tvm-acl-fusion")).absolute()
