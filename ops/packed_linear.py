"""Linear layers on weights that are already in oneDNN's blocked layout, for decoding on a CPU.

Otherwise oneDNN reorders the weight at every call, which at a small batch size is up to half of the work.
"""

import torch
from torch import Tensor

BATCH_SIZE_HINT = 32
# Up to this batch size, in fp32 on an Intel CPU, MKL is faster on the unpacked weight. On an AMD CPU it is slower.
MAX_MKL_BATCH_SIZE = 2


def should_pack_weights(device: torch.device, dtype: torch.dtype, max_batch_size: float) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    if max_batch_size <= MAX_MKL_BATCH_SIZE and dtype == torch.float32 and "Intel" in capabilities["cpu_name"]:
        return False
    instruction_set = "avx512_bf16" if dtype == torch.bfloat16 else "avx2"
    return bool(capabilities.get(instruction_set))


def pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, BATCH_SIZE_HINT)


def packed_linear(x: Tensor, packed_weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """As ops.layers.linear, with no gradient."""
    if addend is not None and addend.ndim == 2:
        return torch.ops.mkldnn._linear_pointwise.binary(x, addend, packed_weight, None, "add")
    return torch.ops.mkldnn._linear_pointwise(x, packed_weight, addend, "none", [], "")
