"""A description of the hardware. Every automatic setting is a function of it, so tests can describe any machine."""

import importlib.util
import shutil
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ops.distributed import all_gather_object, count_ranks_per_gpu, get_device, world_size
from ops.host import get_host_memory_per_rank, get_local_world_size

MIN_TRITON_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Hardware:
    """The same on all ranks. The defaults describe one NVIDIA GPU, from Ampere on."""

    memory_bytes: int  # per rank
    world_size: int = 1
    local_world_size: int = 1
    device_type: str = "cuda"
    has_fast_bfloat16: bool = True
    has_triton: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.device_type == "cuda"


described_hardware: Hardware | None = None  # if set, it replaces the detected hardware


def get_hardware() -> Hardware:
    """The first call is a collective, which build_model makes."""
    return described_hardware or detect_hardware()


@cache
def detect_hardware() -> Hardware:
    """What the weakest rank has, because all ranks must make the same choices."""
    return Hardware(
        memory_bytes=min(all_gather_object(get_total_memory())),
        world_size=world_size(),
        local_world_size=get_local_world_size(),
        device_type=get_device().type,
        has_fast_bfloat16=all(all_gather_object(has_fast_bfloat16())),
        has_triton=all(all_gather_object(torch.cuda.is_available() and can_build_triton_kernels())),
    )


def has_fast_bfloat16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


def can_build_triton_kernels() -> bool:
    """Triton builds its launcher as a Python extension, so it needs a C compiler and Python's headers."""
    return (
        importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability() >= MIN_TRITON_CAPABILITY
        and shutil.which("cc") is not None
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def get_total_memory() -> int:
    """This rank's share in bytes, within any limit from torch.cuda.set_per_process_memory_fraction."""
    if not torch.cuda.is_available():
        return get_host_memory_per_rank()
    gpu_bytes = torch.cuda.get_device_properties(get_device()).total_memory
    fraction = min(torch.cuda.get_per_process_memory_fraction(), 1 / count_ranks_per_gpu())
    return int(gpu_bytes * fraction)


def get_free_memory() -> int:
    """The bytes that this rank can still allocate now. On a CPU that is not measured, and is its total memory."""
    if not torch.cuda.is_available():
        return get_total_memory()
    allocated_bytes = torch.cuda.memory_allocated()
    cached_bytes = torch.cuda.memory_reserved() - allocated_bytes
    driver_free_bytes, _ = torch.cuda.mem_get_info()  # other processes may use the GPU too
    return min(driver_free_bytes // count_ranks_per_gpu() + cached_bytes, get_total_memory() - allocated_bytes)
