"""Process groups and collectives. A single process starts no group, and every collective is then the identity.

GPUs communicate over NCCL. CPU ranks, and ranks that share a GPU, communicate over gloo.
"""

import atexit
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from errors import UserError
from ops.host import (
    check_hostname_is_routable,
    check_no_unusable_gpu,
    divide_cores_among_ranks,
    get_local_world_size,
    tune_malloc,
)

TIMEOUT = timedelta(hours=1)  # of a collective: ranks wait while one of them reads or writes a large model


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """The number of ranks, over all nodes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def count_ranks_per_gpu() -> int:
    return math.ceil(get_local_world_size() / torch.cuda.device_count())


def uses_nccl() -> bool:
    """NCCL refuses ranks that share a GPU."""
    return torch.cuda.is_available() and count_ranks_per_gpu() == 1


def get_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def init_distributed() -> None:
    """Select this rank's GPU and its share of the cores, and join the process group that torchrun describes."""
    if torch.cuda.is_available():
        select_gpu()
    else:
        check_no_unusable_gpu()
        tune_malloc()
    divide_cores_among_ranks()
    rank_count = int(os.environ.get("WORLD_SIZE", 1))
    if rank_count > get_local_world_size():
        check_hostname_is_routable()
    if rank_count > 1:
        init_process_group()


def select_gpu() -> None:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpu_count = torch.cuda.device_count()
    torch.cuda.set_device(local_rank % gpu_count)
    if count_ranks_per_gpu() > 1 and local_rank == 0:
        print(
            f"{get_local_world_size()} ranks share {gpu_count} GPU(s), over gloo. "
            f"--nproc_per_node {gpu_count} is faster.",
            file=sys.stderr,
        )


def init_process_group(**options: Any) -> None:
    if dist.is_initialized():
        return
    if uses_nccl():
        backend = "cuda:nccl,cpu:gloo"
    elif torch.cuda.is_available():
        backend = "cuda:gloo,cpu:gloo"
    else:
        backend = "gloo"
    try:
        dist.init_process_group(backend, timeout=TIMEOUT, **options)
    except RuntimeError as error:
        raise UserError(f"the ranks could not connect ({error}). Is GLOO_SOCKET_IFNAME set on each node?") from None
    atexit.register(destroy_process_group)


def destroy_process_group() -> None:
    # gloo's threads need the GIL to free the last collective's tensors, and abort if Python has shut down by then.
    time.sleep(0.2)
    dist.destroy_process_group()


def build_device_mesh(hybrid_shard: bool) -> Any:
    """One dimension over all ranks, or with `hybrid_shard` two: replicate across nodes, and shard within a node."""
    from torch.distributed.device_mesh import init_device_mesh

    init_process_group(store=dist.HashStore(), rank=0, world_size=1)  # FSDP needs a group even to offload one rank
    if hybrid_shard:
        shape = (world_size() // get_local_world_size(), get_local_world_size())
        mesh = init_device_mesh(get_device().type, shape, mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(get_device().type, (world_size(),))
    for group in mesh.get_all_groups():
        group.set_timeout(TIMEOUT)  # a subgroup does not inherit it
    return mesh


def all_reduce_sum(values: Tensor) -> Tensor:
    """In place."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def all_reduce_any(flag: bool) -> bool:
    return bool(all_reduce_sum(torch.tensor(int(flag))))


def all_gather_object[T](item: T) -> list[T]:
    """Every rank's item, on every rank."""
    items = [item] * world_size()
    if world_size() > 1:
        dist.all_gather_object(items, item)
    return items


def run_on_rank0[T](function: Callable[[], T]) -> T:
    """Rank 0 calls the function while the others wait, and all return its result."""
    result: Any = function() if get_rank() == 0 else None
    return all_gather_object(result)[0]


def run_on_all_ranks[T](function: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank raises, all do, so they stay synchronized and can still save a checkpoint."""
    result: Any = None
    local_error: Any = None
    error_message = ""
    try:
        result = function()
    except Exception as error:
        local_error = error
        error_message = str(error) if isinstance(error, UserError) else traceback.format_exc()
    outcomes = all_gather_object((result, error_message))
    for _, message in outcomes:
        if message:
            raised = local_error or UserError(message)
            raised.is_on_every_rank = True  # type: ignore[union-attr, unused-ignore]
            raise raised
    return [result for result, _ in outcomes]


class GlooReduceScatter:
    """FSDP's reduce-scatter, as an all-to-all and a local sum. gloo's own all-reduces, and is three times slower."""

    allocate = staticmethod(torch.empty)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        received = torch.empty_like(input_tensor, device="cpu")
        dist.all_to_all_single(received, input_tensor.cpu(), group=group)
        by_rank = received.to(output_tensor.device).view(group.size(), -1)
        torch.sum(by_rank, 0, out=output_tensor)


class GlooAllGather:
    """FSDP's all-gather, through CPU memory."""

    allocate = staticmethod(torch.empty)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        gathered = output_tensor
        if output_tensor.is_cuda:
            gathered = torch.empty_like(output_tensor, device="cpu")
        dist.all_gather(list(gathered.chunk(group.size())), input_tensor.cpu(), group=group)
        output_tensor.copy_(gathered)
