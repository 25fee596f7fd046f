"""Asking NVIDIA's driver which GPU this is. Polygraphy cannot, and a Jetson may lack NVML."""

import ctypes

from edge_runtime.errors import UserError

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
"""Values of CUdevice_attribute in cuda.h."""


def describe_gpu() -> str:
    """Return the name and compute capability of the first visible GPU, which TensorRT uses."""
    remedy = (
        "Check the driver, give a container --runtime nvidia and the user the groups video "
        "and render, or choose --backend cpu."
    )
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UserError(f"NVIDIA's driver is not installed. {remedy}") from error
    name = ctypes.create_string_buffer(256)
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
    ):
        raise UserError(f"NVIDIA's driver finds no GPU (CUDA error {status}). {remedy}")
    return f"{name.value.decode(errors='replace')} (sm_{major.value}{minor.value})"
