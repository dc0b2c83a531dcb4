"""Implements `devices`."""

from tvm_acl_fusion.cli.console import print_table


def command() -> None:
    """List this machine's CPU and OpenCL devices. The target opencl takes the first of those."""
    from tvm_acl_fusion import compiler  # noqa: F401  (which imports TVM without PyTorch)
    from tvm_acl_fusion.runtime.discovery import this_hardware
    from tvm_acl_fusion.runtime.opencl.devices import NO_DEVICE, list_devices
    from tvm_acl_fusion.schedules.ops.targets import gpu_of_device

    here = this_hardware(opencl=False, device=None)
    vectors = [name for name in ("avx512f", "avx2", "neon") if name in here.features]
    rows: list[list[object]] = [["cpu", "", "CPU", here.cpu, here.cores, ", ".join([here.architecture, *vectors])]]
    found = list_devices()
    for device in found:
        target = gpu_of_device(device.name, device.vendor, device.kind)
        notes = f"{device.platform}; tiles for {target.name}"
        rows.append(["opencl", device.index, device.kind, device.name, device.compute_units, notes])
    print_table(["target", ">device", "kind", "name", ">cores", "notes"], rows)
    if not found:
        print(f"Note: {NO_DEVICE}")
