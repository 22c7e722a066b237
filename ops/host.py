"""The host: its memory, cores, allocator and network, and whether torch can use its GPU."""

import ctypes
import mmap
import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from errors import UserError

# Parameters of glibc's mallopt.
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def get_local_world_size() -> int:
    """The number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_host_memory_per_rank() -> int:
    return mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES") // get_local_world_size()


def divide_cores_among_ranks() -> None:
    """torchrun defaults to one thread per rank, which would starve training on a CPU and an offloaded optimizer."""
    if get_local_world_size() == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    torch.set_num_threads(max(core_count // get_local_world_size(), 1))


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """One worker per torch thread. Each runs torch single-threaded, or N workers would start N threads each."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # a new thread inherits this
    try:
        with ThreadPoolExecutor(thread_count) as pool:
            yield pool
    finally:
        torch.set_num_threads(thread_count)


@cache
def tune_malloc() -> None:
    """glibc returns large blocks to the kernel at once, and the next tensor pays for page faults. Keep them instead."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_MXFAST, 0)  # without fast bins, the gaps between aligned blocks coalesce
    # Reserve the heap's address range once, which commits no memory, and request huge pages for it.
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(get_host_memory_per_rank() // 2)
    address = libc.malloc(size)
    if address:
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def check_no_unusable_gpu() -> None:
    """For when torch finds no GPU. If the driver lists one, training on the CPU is not what the user meant."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    if result.returncode != 0 or not result.stdout.strip():
        return
    gpu_name, _, driver_version = result.stdout.splitlines()[0].rpartition(", ")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    raise UserError(
        f"torch {torch.__version__}, built for {build}, cannot use this machine's {gpu_name} with NVIDIA driver "
        f"{driver_version}. CUDA 13 requires driver 580 or later. Upgrade the driver, or install a torch build for "
        "the CUDA version that nvidia-smi shows. To run on the CPU instead, set CUDA_VISIBLE_DEVICES= (empty)."
    )


def check_hostname_is_routable() -> None:
    """gloo advertises the address of this node's hostname to other nodes, and on many systems that is loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    try:
        local_address = socket.gethostbyname(socket.gethostname())
        master_address = socket.gethostbyname(os.environ.get("MASTER_ADDR", "localhost"))
    except OSError:
        return
    if local_address.startswith("127.") and not master_address.startswith("127."):
        raise UserError(
            "this node's hostname resolves to loopback, so other nodes cannot reach it. "
            "Set GLOO_SOCKET_IFNAME to its network interface, such as eth0, on every node."
        )
