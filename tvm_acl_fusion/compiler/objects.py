"""Compiles each kernel to object code once: on all cores, and through the disk cache."""

import collections
import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import msgspec
import tvm
from tvm import tirx

from tvm_acl_fusion.compiler import linker
from tvm_acl_fusion.compiler.lock import one_at_a_time
from tvm_acl_fusion.compiler.targets import Machine
from tvm_acl_fusion.compiler.tir_passes import pipeline_name
from tvm_acl_fusion.errors import ConnectionLost
from tvm_acl_fusion.hardware.cores import usable_cores
from tvm_acl_fusion.runtime import cache
from tvm_acl_fusion.runtime.worker import Worker
from tvm_acl_fusion.schedules.codegen import intrinsics
from tvm_acl_fusion.schedules.codegen.scalars import generate
from tvm_acl_fusion.schedules.host.builder import is_host_function
from tvm_acl_fusion.schedules.ops.kernel import Kernel

Source: TypeAlias = Kernel | tirx.PrimFunc  # one of our kernels, or a fallback

_KERNELS_PER_WORKER = 12  # fewer take less time than a worker needs to start
_SLOW_IMPORTS = ("ml_dtypes",)  # TVM imports it if it can, and code generation does not need it
_MAX_WORKERS = 7  # each holds about 200 MB

intrinsics.register()  # a worker cannot unpickle a fallback that calls them before this


class ObjectCode(NamedTuple):
    host: bytes  # an ELF object file
    device: bytes  # a serialised OpenCL module, or nothing


@one_at_a_time()
def compile_one(name: str, source: Source, machine: Machine) -> ObjectCode:
    target, config, is_gpu = machine.tvm_target, {}, machine.is_gpu and not is_host_function(source)
    if not is_gpu and (isinstance(source, Kernel) or is_host_function(source)):
        # Our kernels are vectorised already, and get only checked arguments. LLVM would spend half its time on the
        # SLP vectoriser and on argument checks.
        settings = dict(machine.processor.llvm.export())
        llvm = tvm.target.Target(settings | {"cl-opt": [*settings["cl-opt"], "-vectorize-slp=0"]})
        target, config = llvm.with_host(llvm), {"tirx.disable_assert": True}
    function = generate(source, machine.device_spec) if isinstance(source, Kernel) else source
    with tvm.transform.PassContext(config=config):
        built = tirx.build(tvm.IRModule({name: function}), target, pipeline_name(is_gpu))
    return ObjectCode(linker.object_file(built), linker.opencl_bytes(built))


def _try_to_compile(name: str, source: Source, machine: Machine) -> ObjectCode | None:
    """For a worker. The parent compiles a kernel that fails here again, and so raises the error itself."""
    with contextlib.suppress(Exception):
        return compile_one(name, source, machine)
    return None


def _key(name: str, source: Source, machine: Machine) -> str:
    code = "" if isinstance(source, Kernel) else hashlib.sha256(tvm.ir.save_json(source).encode()).hexdigest()
    return f"{name} {code} {machine.device_spec} {machine.tvm_target}"


class KernelCompiler:
    """The calling thread and worker processes share one queue. Threads would not do: LLVM's options are global."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []

    def expect(self, kernels: int) -> None:
        """Starts the workers that so many kernels repay. They need about a second, which other work can hide."""
        wanted = min(usable_cores() - 1, kernels // _KERNELS_PER_WORKER, _MAX_WORKERS)
        with contextlib.suppress(OSError):  # a limit on processes costs only time
            while len(self._workers) < wanted:
                self._workers.append(Worker(__name__, _SLOW_IMPORTS))

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def compile(self, sources: Mapping[str, Source], machine: Machine) -> list[ObjectCode]:
        keys = {name: _key(name, source, machine) for name, source in sources.items()}
        entries = {name: cache.load_entry("kernels", key) for name, key in keys.items()}
        done = {name: msgspec.msgpack.decode(entry, type=ObjectCode) for name, entry in entries.items() if entry}
        missing = collections.deque(name for name in sources if name not in done)

        def keep(name: str, code: ObjectCode | None) -> None:
            if code:
                done[name] = code
                cache.store_entry("kernels", keys[name], msgspec.msgpack.encode(code))

        def claimed() -> Iterator[str]:
            with contextlib.suppress(IndexError):
                while True:
                    yield missing.popleft()

        def feed(worker: Worker) -> None:
            with contextlib.suppress(ConnectionLost):
                worker.wait_until_started()
                for name in claimed():
                    keep(name, worker.call(None, _try_to_compile, name, sources[name], machine))

        if missing:
            with contextlib.closing(self):
                self.expect(len(missing))
                feeders = {x: threading.Thread(target=feed, args=(x,), daemon=True) for x in self._workers}
                for feeder in feeders.values():
                    feeder.start()
                for name in claimed():
                    keep(name, compile_one(name, sources[name], machine))
                for worker, feeder in feeders.items():
                    if worker.has_started:
                        feeder.join()
            for name in sources.keys() - done.keys():  # its worker failed or died
                keep(name, compile_one(name, sources[name], machine))
            cache.trim_cache("kernels")
        return [done[name] for name in sources]
