"""A Llama-style transformer over a flat list of T tokens. Parameters have their Hugging Face names.

The caller supplies one attention function per layer: prefix-tree attention for training, paged attention for decoding.
In Qwen3.5, most layers have deltanet.py's linear attention instead, and their function is its recurrence.
Weights are cast to the compute dtype where they are used, so they may be fp32 master weights. The residual stream is
always fp32.

To add a parameter, declare it here with its initial value, as in any nn.Module. It is then sharded, trained (under
LoRA too), checkpointed, exported and reloaded.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deltanet import GatedDeltaNet
from linear import Linear, make_meta_parameter
from ops.attention import AttentionFn
from ops.delta_rule import DeltaNetShape, DeltaRuleFn
from ops.layers import apply_rotary_emb, gated_activation, rms_norm
from rope import CosSin, compute_inv_freq, compute_rope_cos_sin

# (hidden [T, hidden_size], the head's weight [vocab_size, hidden_size]) -> what the caller needs of the logits
HeadFn = Callable[[Tensor, Tensor], Any]
MixerFn = AttentionFn | DeltaRuleFn  # the part of a layer that depends on how the tokens are laid out


@dataclass(frozen=True)
class Architecture:
    """pretrained/architecture.py reads these from a config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any] = field(hash=False)  # transformers' rope_parameters
    tie_word_embeddings: bool = False
    gelu: bool = False  # GeGLU instead of SwiGLU
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_over_heads: bool = False  # OLMo normalizes all heads together
    output_gate: bool = False  # Qwen3.5: q_proj also gives a sigmoid gate on the output of attention
    fused: bool = False  # qkv_proj and gate_up_proj, as Phi-3 stores them and as inference uses them
    norm_before: bool = True  # norms before attention and the MLP
    norm_after: bool = False  # norms after them: OLMo, and Gemma 3, which has both
    norm_offset: float = 0.0  # Gemma and Qwen3.5 scale by 1 + weight
    embed_scale: float = 1.0
    query_scale: float = 1.0  # multiplies 1 / sqrt(head_dim)
    sliding_window: int | None = None  # a token attends to this many positions, including its own
    full_attention_layers: tuple[int, ...] = ()  # the layers that have no sliding window
    sliding_window_rope: dict[str, Any] | None = field(default=None, hash=False)  # replaces `rope` in the others
    no_rope_layers: tuple[int, ...] = ()  # SmolLM3
    deltanet_layers: tuple[int, ...] = ()  # Qwen3.5: the layers that have Gated DeltaNet instead of attention
    deltanet: DeltaNetShape | None = None
    scalar_head: bool = False  # a reward model: one score instead of logits
    pad_id: int | None = field(default=None, compare=False)  # the score is read at the last token that is not this
    init_std: float = field(default=0.02, compare=False)

    @property
    def kv_elements_per_token(self) -> int:
        return 2 * len(self.window_by_layer) * self.num_kv_heads * self.head_dim

    @property
    def window_by_layer(self) -> dict[int, int | None]:
        """The sliding window of each layer that has attention."""
        layers = [i for i in range(self.num_layers) if i not in self.deltanet_layers]
        return {i: None if i in self.full_attention_layers else self.sliding_window for i in layers}

    @property
    def long_rope_threshold(self) -> float:
        """A longer sequence uses LongRoPE's long frequencies, at all of its positions."""
        if self.rope["rope_type"] == "longrope":
            return self.rope["original_max_position_embeddings"]
        return math.inf


class Transformer(nn.Module):
    inv_freq: Tensor
    sliding_window_inv_freq: Tensor

    def __init__(self, arch: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.arch = arch
        self.dtype = dtype  # the compute dtype
        self.is_compiled = False
        # Layer i uses activation checkpointing in a micro-batch of more than thresholds[i] tokens.
        self.activation_checkpoint_thresholds = [math.inf] * arch.num_layers

        block_class = PostNormBlock if arch.norm_after else TransformerBlock
        self.embed_tokens = Embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(block_class(arch, dtype, i) for i in range(arch.num_layers))
        self.norm = RMSNorm(arch.hidden_size, arch, dtype)
        if arch.scalar_head:
            self.score = LMHead(1, arch.hidden_size)
        elif not arch.tie_word_embeddings:
            self.lm_head = LMHead(arch.vocab_size, arch.hidden_size)

    def rope_init(self, device: torch.device) -> None:
        """Call after building on the meta device. The frequencies are not buffers, so that no cast can round them."""
        arch = self.arch
        self.inv_freq = compute_inv_freq(arch.rope, arch.head_dim).to(device)
        self.sliding_window_inv_freq = compute_inv_freq(arch.sliding_window_rope or arch.rope, arch.head_dim).to(device)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        use_long_rope: Tensor,
        attention_fns: Mapping[int, MixerFn],
        head_fn: HeadFn,
        max_tokens_across_ranks: int = 0,
    ) -> Any:
        """tokens, positions and use_long_rope (0 or 1) are [T]. attention_fns has one function per layer.

        Returns head_fn(hidden, the head's weight), so that the caller decides which logits are ever materialized.
        `max_tokens_across_ranks` decides activation checkpointing, on which all ranks must agree.
        """
        rope_by_layer = self.compute_rope_by_layer(positions, use_long_rope)
        x = self.embed_tokens(tokens).to(self.dtype).float() * self.arch.embed_scale
        for i, layer in enumerate(self.layers):
            inputs = (x, rope_by_layer[i], attention_fns[i])
            if torch.is_grad_enabled() and max_tokens_across_ranks > self.activation_checkpoint_thresholds[i]:
                x = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(*inputs)
        hidden = self.norm(x)
        if self.head is self.embed_tokens:
            return head_fn(hidden, self.embed_tokens.get_weight())
        return self.head(hidden, head_fn)

    def compute_rope_by_layer(self, positions: Tensor, use_long_rope: Tensor) -> list[CosSin | None]:
        arch = self.arch
        full_rope = compute_rope_cos_sin(arch.rope, self.inv_freq[use_long_rope], positions)
        window_rope = full_rope
        if arch.sliding_window_rope:
            inv_freq = self.sliding_window_inv_freq[use_long_rope]
            window_rope = compute_rope_cos_sin(arch.sliding_window_rope, inv_freq, positions)
        rope_by_layer: list[CosSin | None] = [window_rope] * arch.num_layers
        for i in arch.full_attention_layers:
            rope_by_layer[i] = full_rope
        for i in arch.no_rope_layers:
            rope_by_layer[i] = None
        return rope_by_layer

    @property
    def head(self) -> "VocabularyMatrix":
        if self.arch.scalar_head:
            return self.score
        if self.arch.tie_word_embeddings:
            return self.embed_tokens
        return self.lm_head

    @property
    def device(self) -> torch.device:
        """Where the model computes. Under CPU offload its weights are elsewhere."""
        return self.inv_freq.device

    def get_trainable_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def has_custom_parameters(self) -> bool:
        return any(is_custom_parameter(name) for name, _ in self.named_parameters())


class TransformerBlock(nn.Module):
    def __init__(self, arch: Architecture, dtype: torch.dtype, layer_index: int) -> None:
        super().__init__()
        if arch.deltanet and layer_index in arch.deltanet_layers:
            self.mixer_name = "linear_attn"
            self.linear_attn = GatedDeltaNet(arch.hidden_size, arch.deltanet, arch.norm_eps, arch.fused)
        else:
            self.mixer_name = "self_attn"
            self.self_attn = Attention(arch, dtype)
        self.mlp = MLP(arch)
        self.input_layernorm = RMSNorm(arch.hidden_size, arch, dtype)
        self.post_attention_layernorm = RMSNorm(arch.hidden_size, arch, dtype)

    def forward(self, x: Tensor, rope: CosSin | None, attention_fn: MixerFn) -> Tensor:
        """x is the residual stream, [T, hidden_size] in fp32."""
        token_mixer = getattr(self, self.mixer_name)
        x = x + token_mixer(self.input_layernorm(x), rope, attention_fn)
        return x + self.mlp(self.post_attention_layernorm(x))


class PostNormBlock(nn.Module):
    """The block of OLMo and Gemma 3, which normalize each sublayer's output. Gemma 3 normalizes its input too."""

    def __init__(self, arch: Architecture, dtype: torch.dtype, layer_index: int) -> None:
        super().__init__()
        self.self_attn = Attention(arch, dtype)
        self.mlp = MLP(arch)
        self.input_layernorm: nn.Module = Cast(dtype)
        self.pre_feedforward_layernorm: nn.Module = Cast(dtype)
        if arch.norm_before:
            self.input_layernorm = RMSNorm(arch.hidden_size, arch, dtype)
            self.pre_feedforward_layernorm = RMSNorm(arch.hidden_size, arch, dtype)
        self.post_attention_layernorm = RMSNorm(arch.hidden_size, arch, dtype)
        self.post_feedforward_layernorm = RMSNorm(arch.hidden_size, arch, dtype)

    def forward(self, x: Tensor, rope: CosSin | None, attention_fn: AttentionFn) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rope, attention_fn))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Attention(nn.Module):
    def __init__(self, arch: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.arch = arch
        q_size = arch.num_heads * arch.head_dim
        kv_size = arch.num_kv_heads * arch.head_dim
        q_proj_size = 2 * q_size if arch.output_gate else q_size
        self.qkv_sizes = (q_proj_size, kv_size, kv_size)
        if arch.fused:
            self.qkv_proj = Linear(arch.hidden_size, sum(self.qkv_sizes), arch.qkv_bias)
        else:
            self.q_proj = Linear(arch.hidden_size, q_proj_size, arch.qkv_bias)
            self.k_proj = Linear(arch.hidden_size, kv_size, arch.qkv_bias)
            self.v_proj = Linear(arch.hidden_size, kv_size, arch.qkv_bias)
        self.o_proj = Linear(q_size, arch.hidden_size, arch.out_bias)
        if arch.qk_norm_over_heads:
            self.q_norm = RMSNorm(q_size, arch, dtype)
            self.k_norm = RMSNorm(kv_size, arch, dtype)
        elif arch.qk_norm:
            self.q_norm = RMSNorm(arch.head_dim, arch, dtype)
            self.k_norm = RMSNorm(arch.head_dim, arch, dtype)

    def forward(self, x: Tensor, rope: CosSin | None, attention_fn: AttentionFn) -> Tensor:
        """[T, hidden_size] -> [T, hidden_size]"""
        arch = self.arch
        if arch.fused:
            q, k, v = self.qkv_proj(x).split(self.qkv_sizes, -1)
        else:
            q = self.q_proj(x)
            k = self.k_proj(x)
            v = self.v_proj(x)
        if arch.qk_norm_over_heads:
            q = self.q_norm(q)
            k = self.k_norm(k)

        q = q.unflatten(-1, (arch.num_heads, -1))
        k = k.unflatten(-1, (arch.num_kv_heads, arch.head_dim))
        v = v.unflatten(-1, (arch.num_kv_heads, arch.head_dim))
        if arch.output_gate:
            q, gate = q.chunk(2, -1)
        if arch.qk_norm and not arch.qk_norm_over_heads:
            q = self.q_norm(q)
            k = self.k_norm(k)
        if arch.query_scale != 1:
            q = q * arch.query_scale
        if rope is not None:
            q = apply_rotary_emb(q, *rope)
            k = apply_rotary_emb(k, *rope)

        output = attention_fn(q, k, v)
        if arch.output_gate:
            output = output * gate.sigmoid()
        return self.o_proj(output.flatten(1))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        if arch.fused:
            self.gate_up_proj = Linear(arch.hidden_size, 2 * arch.intermediate_size, arch.mlp_bias)
        else:
            self.gate_proj = Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
            self.up_proj = Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
        self.down_proj = Linear(arch.intermediate_size, arch.hidden_size, arch.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.arch.fused:
            gate, up = self.gate_up_proj(x).chunk(2, -1)
        else:
            gate = self.gate_proj(x)
            up = self.up_proj(x)
        return self.down_proj(gated_activation(gate, up, self.arch.gelu))


class RMSNorm(nn.Module):
    """Computes in fp32, and returns the compute dtype."""

    def __init__(self, size: int, arch: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), 1.0 - arch.norm_offset))
        self.eps = arch.norm_eps
        self.offset = arch.norm_offset
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        # Rounded like every other weight, so that a copy stored in the compute dtype gives the same result.
        scale = self.weight.to(self.dtype).float() + self.offset
        return rms_norm(x.float(), scale, self.eps, self.dtype)


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class VocabularyMatrix(nn.Module):
    """A weight with one row per token. Under LoRA, an adapter may train one of its rows."""

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = make_meta_parameter(vocab_size, hidden_size)
        self.adapter: nn.Module | None = None

    def get_weight(self) -> Tensor:
        if self.adapter is None:
            return self.weight
        return self.adapter(self.weight)


class Embedding(VocabularyMatrix):
    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.get_weight())


class LMHead(VocabularyMatrix):
    def forward(self, hidden: Tensor, head_fn: HeadFn) -> Any:
        """head_fn is called inside forward, because only there does FSDP have the weight all-gathered."""
        return head_fn(hidden, self.get_weight())


# The parameters of the supported families. Adapters and 4-bit scales belong to these modules too.
STOCK_PARAMETER = re.compile(
    r"""(model\.)?
    ( embed_tokens | norm | lm_head | score
    | layers\.\d+\.self_attn\.( (q|k|v|o|qkv)_proj | (q|k)_norm )
    | layers\.\d+\.linear_attn\.( in_proj(_qkv|_z|_b|_a)? | out_proj | conv1d | norm )
    | layers\.\d+\.mlp\.(gate|up|gate_up|down)_proj
    | layers\.\d+\.(input|post_attention|pre_feedforward|post_feedforward)_layernorm
    )\.(weight | bias | scales | adapter\.\w+)
    | (model\.)?layers\.\d+\.linear_attn\.(A_log | dt_bias)""",
    re.VERBOSE,
)


def is_custom_parameter(name: str) -> bool:
    """Whether an edit to this file added the parameter, so that a stock checkpoint does not contain it."""
    return STOCK_PARAMETER.fullmatch(name) is None


def to_hf_key(name: str) -> str:
    """A parameter's key in a Hugging Face weight file."""
    if name.startswith(("lm_head.", "score.")):
        return name
    return f"model.{name}"


@lru_cache(maxsize=1)
def get_declared_values(arch: Architecture, seed: int) -> dict[str, Tensor]:
    """The parameters and buffers that a constructor gives an initial value, by Hugging Face key."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = Transformer(arch, torch.float32)
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {to_hf_key(name): tensor.detach() for name, tensor in tensors if not tensor.is_meta}


def make_initial_weight(arch: Architecture, key: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """The value of a parameter that no weight file contains. It is the same on every rank."""
    declared_values = get_declared_values(arch, seed)
    if key in declared_values:
        return declared_values[key].clone()
    if key.endswith(("bias", "lora_B", "delta")) or key == "score.weight":
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {key}".encode()))
    if key.endswith("lora_A"):  # as in PEFT
        return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[1] ** 0.5
    return torch.empty(shape).normal_(0, arch.init_std, generator=generator)
