"""Write a trained model as a Hugging Face directory (final/) and, under LoRA, as a PEFT adapter (adapter/)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from errors import UserError
from files import atomic_write, read_json, write_json
from model import to_hf_key
from ops.quantized import dequantize, quantize
from ops.rounding import cast_with_dither
from pretrained.adapter import AdapterWeights, LowRankUpdate, compose_adapters, write_adapter
from pretrained.architecture import add_custom_prefix, make_explicit_config
from pretrained.tokenizer import Tokenizer
from pretrained.weights import PretrainedWeights

SHARD_BYTES = 2**31  # the maximum size of a safetensors file, and so of the weights in memory at once


@dataclass
class ExportMetadata:
    """What an export needs besides the trained tensors. Every checkpoint stores it in state.json, as "recipe"."""

    model: str  # the starting model
    model_digest: str = ""
    seed: int = 0
    is_reward_model: bool = False
    lora_scale: float | None = None  # None without LoRA
    new_token: int | None = None  # the token whose row of the head LoRA also trains
    template: str | None = None  # None keeps the model's chat template
    stop_ids: list[int] = field(default_factory=list)
    trained: dict[str, list[int]] = field(default_factory=dict)  # parameter name -> shape
    dtype: str = "float32"  # the compute dtype
    quantized: bool = False

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format, and must not follow a renamed field."""
        return {
            "model": self.model,
            "model_digest": self.model_digest,
            "seed": self.seed,
            "is_reward_model": self.is_reward_model,
            "lora_scale": self.lora_scale,
            "new_token": self.new_token,
            "template": self.template,
            "stop_ids": self.stop_ids,
            "trained": self.trained,
            "dtype": self.dtype,
            "quantized": self.quantized,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            model=stored["model"],
            model_digest=stored["model_digest"],
            seed=stored["seed"],
            is_reward_model=stored["is_reward_model"],
            lora_scale=stored["lora_scale"],
            new_token=stored["new_token"],
            template=stored["template"],
            stop_ids=stored["stop_ids"],
            trained=stored["trained"],
            dtype=stored.get("dtype", "float32"),  # format 1 omits it, and fp32 loses none of its updates
            quantized=stored.get("quantized", False),
        )


def write_model(
    output_directory: Path,
    metadata: ExportMetadata,
    weights: PretrainedWeights,
    tokenizer: Tokenizer,
    get_tensor: Callable[[str], Tensor],
    dtype: torch.dtype,
) -> None:
    """Write adapter/ under LoRA, then final/ in `dtype`. Each replaces an existing one only once it is complete.

    `get_tensor(name)` returns a trained parameter, unsharded and in the compute dtype. It may be a collective: it is
    called once for each parameter, in the order of `metadata.trained`.
    """
    writer = ModelWriter(metadata, weights, tokenizer, get_tensor, dtype)
    try:
        if metadata.lora_scale is not None:
            with atomic_write(output_directory / "adapter") as directory:
                writer.write_adapter(directory)
        with atomic_write(output_directory / "final") as directory:
            writer.write_merged_model(directory)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"could not write the model to {output_directory} ({error}). Fix that, then run the same command."
        ) from None


class ModelWriter:
    def __init__(
        self,
        metadata: ExportMetadata,
        weights: PretrainedWeights,
        tokenizer: Tokenizer,
        get_tensor: Callable[[str], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.metadata = metadata
        self.weights = weights
        self.tokenizer = tokenizer
        self.get_tensor = get_tensor
        self.dtype = dtype
        self.shapes = weights.validate_parameter_shapes()
        for name in metadata.trained:
            if ".adapter." not in name and name not in self.shapes:
                raise UserError(f"the checkpoint has {name}, which is not a parameter in model.py.")
        self.pad_token = self.select_pad_token()
        self.adapter = AdapterWeights()
        if metadata.lora_scale is not None:
            weights.check_unchanged()
            self.adapter = self.gather_adapter(metadata.lora_scale)

    def read_frozen_weight(self, name: str, rows: slice) -> Tensor:
        """A weight that was not trained, with the rounding and quantisation that the run applied to it."""
        key = to_hf_key(name)
        weight = self.weights.read(key, self.shapes[name], rows)
        weight = cast_with_dither(weight, getattr(torch, self.metadata.dtype), self.metadata.seed, key, rows.start)
        if self.metadata.quantized and name.endswith(".weight") and "_proj" in name:
            if torch.cuda.is_available():
                weight = weight.cuda()
            weight = dequantize(*quantize(weight), weight.dtype).cpu()
        return weight

    def gather_adapter(self, scale: float) -> AdapterWeights:
        """Convert the parameters that a LoRA run trained to updates of the starting model."""
        tensors = {name: self.get_tensor(name).float() for name in self.metadata.trained}
        token_id = self.metadata.new_token
        adapter = AdapterWeights()
        for name, tensor in tensors.items():
            module, _, adapter_parameter = name.partition(".adapter.")
            key = to_hf_key(f"{module}.weight")
            if not adapter_parameter:  # a score head or a custom parameter
                adapter.full_weights[to_hf_key(name)] = tensor
            elif adapter_parameter == "lora_A":
                adapter.low_rank[key] = LowRankUpdate(tensor, scale * tensors[f"{module}.adapter.lora_B"])
            elif adapter_parameter == "delta" and token_id is not None:
                row = self.read_frozen_weight(f"{module}.weight", slice(token_id, token_id + 1)) + tensor
                adapter.token_rows[key] = {token_id: row[0]}
        return adapter

    def write_adapter(self, directory: Path) -> None:
        """If the run started from an adapter, write both as one, which applies to the original base."""
        weights = self.weights
        self.write_tokenizer(directory)
        write_adapter(
            directory,
            compose_adapters(weights.adapter, self.adapter),
            weights.pinned_base_name,
            self.metadata.is_reward_model,
            self.get_language_model_path(),
            weights.custom_keys,
        )
        if Path(weights.pinned_base_name).is_dir():  # a Hub model is identified by its commit instead
            write_json(directory / "base_model.json", weights.describe_base())
        if self.metadata.quantized:
            write_json(directory / "quantization.json", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})

    def get_language_model_path(self) -> str | None:
        """For a multimodal base: where its language model is, in the class that transformers' Auto class selects."""
        if not self.weights.is_multimodal:
            return None
        if self.weights.config["model_type"] == "qwen3_5_text" and not self.metadata.is_reward_model:
            return "model"  # AutoModelForCausalLM loads only the language model
        return "model.language_model"

    def write_merged_model(self, directory: Path) -> None:
        self.write_tokenizer(directory)
        self.write_configs(directory)
        sizes = {name: self.dtype.itemsize * math.prod(shape) for name, shape in self.shapes.items()}
        shards = plan_shards(sizes)
        weight_map = {}
        for number, names in enumerate(shards, 1):
            file_name = "model.safetensors"
            if len(shards) > 1:
                file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            self.write_shard(directory / file_name, names)
            weight_map.update({to_hf_key(name): file_name for name in names})
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            write_json(directory / "model.safetensors.index.json", index)

    def write_shard(self, path: Path, names: list[str]) -> None:
        tensors = {to_hf_key(name): self.compute_merged_weight(name) for name in names}
        save_file(tensors, path, {"format": "pt"})

    def compute_merged_weight(self, name: str) -> Tensor:
        key = to_hf_key(name)
        rows = slice(0, self.shapes[name][0])
        if key in self.adapter.full_weights:
            weight = self.adapter.full_weights[key]
        elif name in self.metadata.trained:
            weight = self.get_tensor(name)
        else:
            weight = self.read_frozen_weight(name, rows)
        weight = self.adapter.apply(key, weight, rows)
        return cast_with_dither(weight, self.dtype, self.metadata.seed, key).contiguous()

    def select_pad_token(self) -> str | None:
        """For a new reward model, a padding token that is no stop token: transformers scores the last other token."""
        if not self.metadata.is_reward_model or self.weights.arch.pad_id is not None:
            return None
        special_token_ids = self.tokenizer.special_token_ids
        for token in (self.tokenizer.special_tokens_map.get("pad_token", ""), *special_token_ids):
            if token in special_token_ids and special_token_ids[token] not in self.metadata.stop_ids:
                return token
        return None

    def write_tokenizer(self, directory: Path) -> None:
        """Copy the starting model's tokenizer files, with the chat template and padding token of the run."""
        overrides = {}
        if self.metadata.template not in (None, self.tokenizer.config.get("chat_template")):
            overrides["chat_template"] = self.metadata.template
        if self.pad_token:
            overrides["pad_token"] = self.pad_token
        # Qwen3.5 names Qwen2's class, which splits words differently. transformers corrects only a multimodal model's.
        if self.weights.arch.deltanet and self.tokenizer.config.get("tokenizer_class") == "Qwen2Tokenizer":
            overrides["tokenizer_class"] = "Qwen3_5Tokenizer"

        for name, content in self.tokenizer.files.items():
            if "chat_template" in overrides and name.endswith(".jinja"):
                continue  # a template file would take precedence over tokenizer_config.json
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        if overrides:
            update_json(directory / "tokenizer_config.json", overrides)
        if self.pad_token and (directory / "special_tokens_map.json").exists():
            update_json(directory / "special_tokens_map.json", {"pad_token": self.pad_token})

    def write_configs(self, directory: Path) -> None:
        """config.json, and for a language model generation_config.json."""
        token_ids = self.get_config_token_ids()
        config = make_explicit_config(self.weights.config) | token_ids
        config["dtype"] = config["torch_dtype"] = str(self.dtype).removeprefix("torch.")
        config.pop("auto_map", None)  # remote code is not exported
        config.pop("_name_or_path", None)
        if len(self.metadata.stop_ids) == 1:
            config["eos_token_id"] = self.metadata.stop_ids[0]
        if self.weights.custom_keys:
            config = add_custom_prefix(config, self.weights.custom_keys)
        write_json(directory / "config.json", config)

        if not self.metadata.is_reward_model:
            generation_config = read_json(self.weights.directory / "generation_config.json") | token_ids
            generation_config.pop("_from_model_config", None)  # with it, transformers may rebuild the file's values
            write_json(directory / "generation_config.json", generation_config)

    def get_config_token_ids(self) -> dict[str, Any]:
        special_token_ids = self.tokenizer.special_token_ids
        token_ids: dict[str, Any] = {"eos_token_id": self.metadata.stop_ids}
        if "bos_token" in self.tokenizer.special_tokens_map:
            token_ids["bos_token_id"] = special_token_ids[self.tokenizer.special_tokens_map["bos_token"]]
        if self.pad_token:
            token_ids["pad_token_id"] = special_token_ids[self.pad_token]
        elif self.metadata.is_reward_model:
            token_ids["pad_token_id"] = self.weights.arch.pad_id
        return token_ids


def plan_shards(sizes: dict[str, int]) -> list[list[str]]:
    """Split parameter names, in order, into files of at most SHARD_BYTES. A larger parameter gets its own file."""
    shards: list[list[str]] = []
    free_bytes = 0
    for name, size in sizes.items():
        if not shards or size > free_bytes:
            shards.append([])
            free_bytes = SHARD_BYTES
        shards[-1].append(name)
        free_bytes -= size
    return shards


def update_json(path: Path, values: dict[str, Any]) -> None:
    write_json(path, read_json(path) | values)
