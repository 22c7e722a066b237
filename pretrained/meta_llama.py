"""Read Meta's Llama 3 format (params.json, consolidated.NN.pth) as a Hugging Face config and tensors."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from errors import UserError
from pretrained.tensor_files import StoredTensor

HF_MODULE_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "model.output": "lm_head",
}
LLAMA3_2_HIDDEN_SIZES = (2048, 3072)  # the 1B and 3B models


def index_tensors(params: dict[str, Any], paths: list[Path]) -> dict[str, StoredTensor]:
    """The tensors by Hugging Face key. `params` is params.json, and `paths` are the tensor-parallel shards."""
    if not paths or "quantization_args" in params:
        raise UserError("a directory with params.json needs unquantised weights in consolidated.00.pth.")
    state_dicts = [torch.load(path, map_location="cpu", mmap=True, weights_only=True) for path in paths]
    head_dim = params["dim"] // params["n_heads"]

    tensors = {}
    for meta_key, first_shard in state_dicts[0].items():
        shards = [first_shard]  # vectors are replicated
        if first_shard.ndim == 2:
            shards = [state_dict[meta_key] for state_dict in state_dicts]
        shard_dim = 1 if meta_key.endswith(("wo.weight", "w2.weight")) else 0
        shape = list(first_shard.shape)
        shape[shard_dim] *= len(shards)
        rotary_dim = head_dim if meta_key.endswith(("wq.weight", "wk.weight")) else None
        tensors[convert_key(meta_key)] = StoredTensor(tuple(shape), partial(read_rows, shards, shard_dim, rotary_dim))
    return tensors


def convert_key(meta_key: str) -> str:
    key = f"model.{meta_key}"
    for meta_name, hf_name in HF_MODULE_NAMES.items():
        key = key.replace(f"{meta_name}.", f"{hf_name}.")
    return key


def read_rows(shards: list[Tensor], shard_dim: int, rotary_dim: int | None, rows: slice) -> Tensor:
    weight = shards[0]
    if len(shards) > 1:
        weight = torch.cat(shards, shard_dim)
    if rotary_dim:  # Meta rotates the pairs (0, 1), (2, 3), ...; Hugging Face rotates (0, d/2), (1, d/2 + 1), ...
        weight = weight.unflatten(0, (-1, rotary_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    return weight[rows]


def make_config(params: dict[str, Any], tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    """The config.json that is equivalent to params.json."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tensors["model.embed_tokens.weight"].shape[0],
        "hidden_size": params["dim"],
        "intermediate_size": tensors["model.layers.0.mlp.up_proj.weight"].shape[0],
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads", params["n_heads"]),
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": params.get("rope_theta", 500000.0),
        "max_position_embeddings": 8192,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    if params.get("use_scaled_rope"):
        default_factor = 32.0 if params["dim"] in LLAMA3_2_HIDDEN_SIZES else 8.0  # params.json usually omits it
        config["max_position_embeddings"] = 131072
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": params.get("rope_scaling_factor", default_factor),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config
