"""The linear layer of every projection in the network."""

import torch
from torch import Tensor, nn

from ops.layers import linear


class Linear(nn.Module):
    """Like nn.Linear, but it casts its weight to the input's dtype, and can hold a LoRA adapter."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = make_meta_parameter(out_features, in_features)
        self.bias = make_meta_parameter(out_features) if bias else None
        self.adapter: nn.Module | None = None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.adapter is None:
            return self.multiply_add(x, bias)
        # The adapter's output is added before the product is rounded. After that, bf16 would lose a small update.
        output = self.multiply_add(x, self.adapter(x))
        if bias is None:
            return output
        return output + bias

    def multiply_add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        """x @ weight.T + addend. The subclasses for 4-bit and for packed weights override this."""
        return linear(x, self.weight, addend)


def make_meta_parameter(*shape: int) -> nn.Parameter:
    """A parameter with no memory. shard.build_model allocates it and fills it."""
    return nn.Parameter(torch.empty(shape, device="meta"))
