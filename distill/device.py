"""Device and precision selection, and the settings of the CPU allocator."""

import ctypes
import platform
from functools import cache
from pathlib import Path

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from malloc.h


@cache
def _read_cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def has_native_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Without them, bf16 is up to 150 times slower than fp32."""
    return bool({"avx512_bf16", "amx_bf16"} & set(_read_cpu_info().get("flags", "").split()))


def get_default_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def get_fastest_precision(device: torch.device) -> str:
    """Return the key of the fastest of `DTYPES` on `device`."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and has_native_bf16() else "fp32"


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`, which is a key of `DTYPES` or "auto"."""
    return DTYPES[get_fastest_precision(device) if precision == "auto" else precision]


def describe_device(device: torch.device) -> str:
    """Return the model name of `device`. For a CPU, add its bf16 support and torch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type.upper()
    name = _read_cpu_info().get("model name") or platform.processor() or platform.machine()
    family = f" (family {_read_cpu_info()['cpu family']})" if "cpu family" in _read_cpu_info() else ""
    thread_count = torch.get_num_threads()
    unit = "threads" if thread_count > 1 else "thread"
    return f"{name}{family}, {'with' if has_native_bf16() else 'without'} bf16, {thread_count} {unit}"


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Raise glibc's mmap and trim thresholds, so that large tensors do not page-fault again at every step."""
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_memory() -> None:
    """Return free heap memory to the kernel between stages, whose tensors have different sizes."""
    if libc := _load_glibc():
        libc.malloc_trim(0)
