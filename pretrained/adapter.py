"""Read and write PEFT's LoRA adapters, as updates to a base model's weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from errors import UserError
from files import write_json
from pretrained.hub import split_revision

PEFT_PREFIX = "base_model.model."
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
CUSTOM_PEFT_TYPE = "CUSTOM_LORA"  # an adapter with parameters that a fork added, which PEFT must reject

# Fields of adapter_config.json that are read here, or that do not affect inference. Any other field must be unset.
SUPPORTED_FIELDS = {
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "runtime_config",
    "target_modules",
    "trainable_token_indices",
    "use_rslora",
}
SUPPORTED_VALUES = {
    "peft_type": ["LORA", CUSTOM_PEFT_TYPE],
    "task_type": ["CAUSAL_LM", "SEQ_CLS"],
    "init_lora_weights": ["True", "gaussian", "eva", "orthogonal"],  # the other methods modify the base weights
}


class LowRankUpdate(NamedTuple):
    """weight += b @ a"""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank], already multiplied by the LoRA scale


@dataclass
class AdapterWeights:
    """An adapter's updates, by the Hugging Face key of the weight that they apply to."""

    low_rank: dict[str, LowRankUpdate] = field(default_factory=dict)
    token_rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # token id -> replacement row
    full_weights: dict[str, Tensor] = field(default_factory=dict)  # replacements: modules_to_save and biases

    def apply(self, key: str, weight: Tensor, rows: slice) -> Tensor:
        """Apply `low_rank` and `token_rows` to `weight`, which holds `rows` of the weight named `key`."""
        if key in self.low_rank:
            update = self.low_rank[key]
            weight = weight.float() + update.b[rows] @ update.a
        for token_id, row in self.token_rows.get(key, {}).items():
            if rows.start <= token_id < rows.stop:
                weight = weight.float().index_copy(0, torch.tensor([token_id - rows.start]), row[None])
        return weight


def strip_language_model_prefix(key: str) -> str:
    """Convert a key in a multimodal model to the key in its language model alone."""
    return key.removeprefix("language_model.").replace("model.language_model.", "model.")


def get_module_name(key: str) -> str:
    """model.layers.0.self_attn.q_proj.weight -> q_proj"""
    return key.split(".")[-2]


def check_adapter_config(config: dict[str, Any], directory: Path) -> None:
    for name, value in config.items():
        if value and name not in SUPPORTED_FIELDS and str(value) not in SUPPORTED_VALUES.get(name, ()):
            raise UserError(f"{directory}: adapters with {name}={value} are not implemented. Merge it with peft first.")
    for name in ("peft_type", "base_model_name_or_path", "r", "lora_alpha"):
        if not config.get(name):
            raise UserError(f"{directory}: adapter_config.json has no {name}.")


def read_adapter(config: dict[str, Any], path: Path) -> AdapterWeights:
    """Read adapter_model.safetensors in fp32. `config` is adapter_config.json."""
    if not path.exists():
        raise UserError(f"{path.parent} has no {path.name}.")
    tensors = {}
    for peft_key, tensor in load_file(path).items():
        tensors[strip_language_model_prefix(peft_key.removeprefix(PEFT_PREFIX))] = tensor.float()
    scale = config["lora_alpha"] / config["r"]
    if config.get("use_rslora"):
        scale = config["lora_alpha"] / config["r"] ** 0.5

    adapter = AdapterWeights()
    for key, tensor in tensors.items():
        if "lora_embedding" in key:
            raise UserError(f"{path.parent}: LoRA on the embeddings is not implemented. Merge it with peft first.")
        if key.endswith(".lora_A.weight"):
            module = key.removesuffix(".lora_A.weight")
            adapter.low_rank[f"{module}.weight"] = LowRankUpdate(tensor, scale * tensors[f"{module}.lora_B.weight"])
        elif key.endswith(TOKEN_ROWS_SUFFIX):
            weight_key = key.removesuffix(TOKEN_ROWS_SUFFIX) + ".weight"
            token_ids = config["trainable_token_indices"]
            if isinstance(token_ids, dict):
                token_ids = token_ids[get_module_name(weight_key)]
            adapter.token_rows[weight_key] = dict(zip(token_ids, tensor, strict=True))
        elif not key.endswith(".lora_B.weight") and ".original_module." not in key:
            adapter.full_weights[key.replace(".base_layer", "").replace(".modules_to_save", "")] = tensor
    return adapter


def compose_adapters(first: AdapterWeights, second: AdapterWeights) -> AdapterWeights:
    """One adapter that equals `first` followed by `second`. Ranks add up."""
    composed = AdapterWeights(full_weights=first.full_weights | second.full_weights)
    for key, update in first.low_rank.items():
        if key not in second.full_weights:  # a replacement was trained from the weight with this update merged
            composed.low_rank[key] = update
    for key, update in second.low_rank.items():
        if key in composed.low_rank:
            earlier = composed.low_rank[key]
            update = LowRankUpdate(torch.cat([earlier.a, update.a]), torch.cat([earlier.b, update.b], dim=1))
        composed.low_rank[key] = update
    for key in first.token_rows | second.token_rows:
        composed.token_rows[key] = first.token_rows.get(key, {}) | second.token_rows.get(key, {})
    return composed


def write_adapter(
    directory: Path,
    adapter: AdapterWeights,
    base_name: str,
    is_reward_model: bool,
    language_model_path: str | None,
    custom_keys: Sequence[str],
) -> None:
    """Write adapter_model.safetensors and adapter_config.json. `base_name` is a path or `org/name@commit`.

    For a multimodal base, `language_model_path` is the path of the language model in the class that peft will load.
    """
    rank = max(len(update.a) for update in adapter.low_rank.values())
    tensors = {}
    for key, tensor in make_peft_tensors(adapter, rank).items():
        if language_model_path:
            key = re.sub(r"^model\.", f"{language_model_path}.", key)
        tensors[PEFT_PREFIX + key] = tensor.contiguous()
    save_file(tensors, directory / "adapter_model.safetensors")

    config = make_peft_config(adapter, rank, base_name)
    if is_reward_model:
        config["task_type"] = "SEQ_CLS"
    if language_model_path:
        # A vision tower has modules of the same names. And in another class, peft would skip the weights with only a
        # warning, while a pattern that matches nothing is an error.
        layer_pattern = re.escape(f"{language_model_path}.layers.") + r".*\."
        config["target_modules"] = f"({layer_pattern})?({'|'.join(config['target_modules'])})"
    if custom_keys:
        config["peft_type"] = CUSTOM_PEFT_TYPE
    write_json(directory / "adapter_config.json", config)


def make_peft_tensors(adapter: AdapterWeights, rank: int) -> dict[str, Tensor]:
    """The tensors by PEFT's keys, with every low-rank update zero-padded to `rank`."""
    tensors = {}
    for key, tensor in adapter.full_weights.items():
        module, _, parameter_name = key.rpartition(".")
        if f"{module}.weight" in adapter.low_rank:
            key = f"{module}.base_layer.{parameter_name}"
        tensors[key] = tensor.clone()  # tied weights share memory, which safetensors rejects
    for key, update in adapter.low_rank.items():
        module = key.removesuffix(".weight")
        padding = rank - len(update.a)
        tensors[f"{module}.lora_A.weight"] = F.pad(update.a, (0, 0, 0, padding))
        tensors[f"{module}.lora_B.weight"] = F.pad(update.b, (0, padding))
    for key, rows in adapter.token_rows.items():
        tensors[key.removesuffix(".weight") + TOKEN_ROWS_SUFFIX] = torch.stack(list(rows.values()))
    return tensors


def make_peft_config(adapter: AdapterWeights, rank: int, base_name: str) -> dict[str, Any]:
    base_name_or_path, revision = split_revision(base_name)
    saved_keys = [key for key in adapter.full_weights if key.endswith(".weight") and key not in adapter.low_rank]
    has_biases = any(key.endswith(".bias") for key in adapter.full_weights)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name_or_path,
        "r": rank,
        "lora_alpha": rank,  # a scale of 1, because lora_B is already scaled
        "target_modules": sorted({get_module_name(key) for key in adapter.low_rank}),
        "modules_to_save": sorted({get_module_name(key) for key in saved_keys}) or None,
        "bias": "all" if has_biases else "none",
    }
    if revision:
        config["revision"] = revision
    if adapter.token_rows:
        token_ids = {get_module_name(key): list(rows) for key, rows in adapter.token_rows.items()}
        config["trainable_token_indices"] = token_ids
    return config
