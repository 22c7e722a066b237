"""LoRA and QLoRA. Adapters plug into the `adapter` attributes in model.py. Their parameters have PEFT's names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor, nn

from errors import UserError, suggest_name
from linear import Linear, make_meta_parameter
from model import Transformer, is_custom_parameter
from ops.quantized import QuantizedLinearFunction, allocate_quantized
from ops.rounding import cast_with_dither


class Adapter(nn.Module):
    enabled = True


class LoRALinear(Adapter):
    """scale * x @ A.T @ B.T, which a Linear adds to its output. B starts at zero."""

    def __init__(self, in_features: int, out_features: int, rank: int, scale: float) -> None:
        super().__init__()
        self.lora_A = make_meta_parameter(rank, in_features)
        self.lora_B = make_meta_parameter(out_features, rank)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:  # the Linear still runs the same kernel, so the reference rounds as the policy does
            return x.new_zeros(len(x), len(self.lora_B))
        low_rank = F.linear(x, self.lora_A.to(x.dtype)) * self.scale
        return F.linear(low_rank, self.lora_B.to(x.dtype))


class TrainableTokenAdapter(Adapter):
    """A trained offset to one token's row of the head.

    In a base model, the row of an end-of-turn token that it never saw is nearly equal to those of other unused tokens,
    and no update to the layers below can separate them.
    """

    def __init__(self, token_id: int, hidden_size: int, seed: int, weight_key: str) -> None:
        super().__init__()
        self.token_id = token_id
        self.seed = seed
        self.weight_key = weight_key
        self.delta = make_meta_parameter(1, hidden_size)

    def forward(self, weight: Tensor) -> Tensor:
        if not self.enabled:
            return weight
        return self.add_delta(weight, self.delta)

    def add_delta(self, weight: Tensor, delta: Tensor) -> Tensor:
        """A copy of the weight, with the row rounded exactly as the export rounds it."""
        row = weight[self.token_id].float() + delta.to(weight.dtype)
        rounded_row = cast_with_dither(row.detach(), weight.dtype, self.seed, self.weight_key, self.token_id)
        straight_through = rounded_row + (row - row.detach())
        weight = weight.clone()
        weight[self.token_id] = straight_through[0]
        return weight


class QuantizedLinear(Linear):
    """A frozen Linear whose `weight` holds 4-bit codes."""

    def __init__(self, source: Linear) -> None:
        super().__init__(source.in_features, source.out_features)
        codes, scales = allocate_quantized(source.weight)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = source.bias
        self.adapter = source.adapter

    def multiply_add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return QuantizedLinearFunction.apply(x, self.weight, self.scales, addend)


def get_projections(model: Transformer) -> dict[str, Linear]:
    """The pretrained linear layers, by module name."""
    projections = {}
    for name, module in model.named_modules():
        if isinstance(module, Linear) and not is_custom_parameter(f"{name}.weight"):
            projections[name] = module
    return projections


def add_lora(
    model: Transformer, rank: int, scale: float, targets: Sequence[str], new_token: int | None, seed: int
) -> None:
    """Freeze a meta model's pretrained weights, and add adapters to the projections in `targets`, or to all."""
    for name, parameter in model.named_parameters():
        if name != "score.weight" and not is_custom_parameter(name):
            parameter.requires_grad = False
            parameter.data = parameter.data.to(model.dtype)  # a frozen weight needs no fp32 master copy

    if new_token is not None and not model.arch.scalar_head:
        head_key = "model.embed_tokens.weight" if model.arch.tie_word_embeddings else "lm_head.weight"
        model.head.adapter = TrainableTokenAdapter(new_token, model.arch.hidden_size, seed, head_key)

    projections = get_projections(model)
    available = sorted({name.rpartition(".")[2] for name in projections})
    for target in targets:
        if target not in available:
            raise UserError(
                f"lora_targets: this model has {', '.join(available)}, but no {target}."
                + suggest_name(target, available)
            )
    for name, projection in projections.items():
        if not targets or name.rpartition(".")[2] in targets:
            projection.adapter = LoRALinear(projection.in_features, projection.out_features, rank, scale)


def quantize_base(model: Transformer) -> None:
    """Replace each projection of a meta model with its 4-bit form."""
    for name, projection in get_projections(model).items():
        model.set_submodule(name, QuantizedLinear(projection))


@contextmanager
def disable_adapters(model: Transformer) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
