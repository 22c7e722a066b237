"""Access to a parameter or gradient that FSDP may have sharded by rows. A plain tensor is its own single shard."""

import math
from typing import Any

import torch
from torch import Tensor

from ops.distributed import GlooAllGather, get_device, uses_nccl


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow down the start of an unsharded run


def get_local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def get_shard_slice(tensor: Any) -> slice:
    """The rows of the full tensor that get_local_shard returns. FSDP splits as torch.chunk does."""
    if not is_dtensor(tensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    rows_per_shard = math.ceil(len(tensor) / mesh.shape[-1])
    start = rows_per_shard * mesh.get_coordinate()[-1]
    return slice(min(start, len(tensor)), min(start + rows_per_shard, len(tensor)))


def gather_full_tensor(tensor: Any, dtype: torch.dtype) -> Tensor:
    """The unsharded tensor on this rank's device. It is a collective: every rank must call it."""
    tensor = tensor.detach().to(get_device(), dtype)
    if not is_dtensor(tensor):
        return tensor
    if uses_nccl():
        return tensor.full_tensor()
    group = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)
    rows_per_shard = math.ceil(len(tensor) / group.size())
    local_shard = tensor.to_local()
    padded_shard = torch.empty(rows_per_shard, *tensor.shape[1:], dtype=dtype)
    padded_shard[: len(local_shard)] = local_shard
    gathered = torch.empty(group.size() * rows_per_shard, *tensor.shape[1:], dtype=dtype)
    GlooAllGather()(gathered, padded_shard, group)
    return gathered[: len(tensor)].to(get_device())
