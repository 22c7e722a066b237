"""A model's starting weights, read by row range: from Hugging Face's or Meta's files, plus an adapter, or random."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from errors import UserError
from files import compute_hash, hash_files, read_json
from model import Transformer, is_custom_parameter, make_initial_weight, to_hf_key
from pretrained import meta_llama
from pretrained.adapter import (
    AdapterWeights,
    check_adapter_config,
    get_module_name,
    read_adapter,
    strip_language_model_prefix,
)
from pretrained.architecture import (
    MULTIMODAL_TEXT_FAMILIES,
    get_family,
    get_text_config,
    read_architecture,
    strip_custom_prefix,
)
from pretrained.hub import pin_revision, read_base_model_name, resolve_model_directory
from pretrained.identity import serialize_architecture
from pretrained.tensor_files import StoredTensor, find_safetensors_files, get_file_stats, index_safetensors
from pretrained.tokenizer import load_tokenizer

# The weights of vision and of multi-token prediction, on which the language model's output does not depend.
SKIPPED_KEY_PATTERN = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
EMBEDDING_KEY = "model.embed_tokens.weight"
LM_HEAD_KEY = "lm_head.weight"
SCORE_KEY = "score.weight"


def read_config(model: str) -> dict[str, Any]:
    """The config.json of a model or of an adapter's base. Rejects what is not implemented, and downloads no weights."""
    directory = resolve_model_directory(model, with_weights=False)
    adapter_config = read_json(directory / "adapter_config.json")
    if adapter_config:
        check_adapter_config(adapter_config, directory)
        if (directory / "quantization.json").exists():
            raise UserError(f"{model} was trained on a 4-bit base, and fits no other. Use its run's final/.")
        directory = resolve_model_directory(read_base_model_name(directory), with_weights=False)
    config = get_text_config(strip_custom_prefix(read_json(directory / "config.json")))
    if config:  # Meta's format has none
        read_architecture(config)
    return config


class PretrainedWeights:
    """An index of the tensors of `model`, by Hugging Face key. Only an adapter is held in memory.

    `seed` initialises the weights that no file holds. `scalar_head` replaces the LM head with a score head.
    """

    def __init__(self, model: str, seed: int = 0, scalar_head: bool = False) -> None:
        self.seed = seed
        self.config = read_config(model)
        model_directory = resolve_model_directory(model, with_weights=True)
        adapter_config = read_json(model_directory / "adapter_config.json")
        self.is_adapter = bool(adapter_config)

        self.base_name = read_base_model_name(model_directory) or model
        self.directory = resolve_model_directory(self.base_name, with_weights=True)
        self.pinned_base_name = pin_revision(self.base_name)
        self.is_multimodal = read_json(self.directory / "config.json").get("model_type") in MULTIMODAL_TEXT_FAMILIES
        self.base_files, self.tensors = self.index_base_model()
        self.base_arch = read_architecture(self.config)
        self.is_random = not self.tensors

        self.files = self.base_files
        self.adapter = AdapterWeights()
        if self.is_adapter:
            self.check_adapter_base(model_directory)
            adapter_path = model_directory / "adapter_model.safetensors"
            self.files = [model_directory / "adapter_config.json", adapter_path, *self.base_files]
            self.adapter = read_adapter(adapter_config, adapter_path)
            self.add_full_weights(adapter_config.get("modules_to_save") or [])
        self.file_stats = get_file_stats(self.files)

        pad_id = self.config.get("pad_token_id") if self.base_arch.scalar_head else None
        is_reward_adapter = adapter_config.get("task_type") == "SEQ_CLS"
        if is_reward_adapter:  # it was trained with its own tokenizer's padding token
            tokenizer = load_tokenizer(model)
            pad_id = tokenizer.special_token_ids.get(tokenizer.special_tokens_map.get("pad_token", ""))
        if scalar_head or is_reward_adapter:
            self.config = make_classifier_config(self.config)
        self.arch = replace(read_architecture(self.config), pad_id=pad_id)

    def index_base_model(self) -> tuple[list[Path], dict[str, StoredTensor]]:
        """The base model's weight files and tensors. For Meta's format, also sets `config`."""
        if self.config:
            paths = find_safetensors_files(self.directory)
            tensors = {}
            for key, tensor in index_safetensors(paths).items():
                if not SKIPPED_KEY_PATTERN.match(key):
                    tensors[strip_language_model_prefix(key)] = tensor
            return paths, tensors

        params = read_json(self.directory / "params.json")
        if not params:
            raise UserError(f"{self.directory} has no config.json, so it is not a model directory.")
        paths = sorted(self.directory.glob("consolidated.*.pth"))
        tensors = meta_llama.index_tensors(params, paths)
        self.config = meta_llama.make_config(params, tensors)
        return paths, tensors

    def add_full_weights(self, modules_to_save: list[str]) -> None:
        """Let the adapter's full weights replace the base model's."""
        if self.base_arch.tie_word_embeddings and EMBEDDING_KEY in self.tensors:
            self.resolve_tied_weights(modules_to_save)
        for key, tensor in self.adapter.full_weights.items():
            self.tensors[key] = StoredTensor(tuple(tensor.shape), tensor.__getitem__)
        if EMBEDDING_KEY in self.adapter.full_weights:  # the vocabulary may have grown
            self.config["vocab_size"] = self.tensors[EMBEDDING_KEY].shape[0]
        for rows in self.adapter.token_rows.values():
            if max(rows) >= self.config["vocab_size"]:
                raise UserError(f"the adapter trains token {max(rows)}, which {self.base_name} does not have.")

    def resolve_tied_weights(self, modules_to_save: list[str]) -> None:
        """Follow PEFT: a module in `modules_to_save` or with LoRA is untied, and any other replacement is shared."""
        full_weights = self.adapter.full_weights
        untied_keys = []
        tied_keys = []
        for key in (EMBEDDING_KEY, LM_HEAD_KEY):
            if key in full_weights and any(get_module_name(key) in module for module in modules_to_save):
                untied_keys.append(key)
            else:
                tied_keys.append(key)

        if untied_keys or LM_HEAD_KEY in self.adapter.low_rank:
            if self.adapter.token_rows:
                raise UserError("an adapter with token rows and an untied head is not implemented. Merge it with peft.")
            self.config["tie_word_embeddings"] = False
            self.tensors[LM_HEAD_KEY] = self.tensors[EMBEDDING_KEY]
        replacements = [full_weights[key] for key in tied_keys if key in full_weights]
        if replacements:
            full_weights.update(dict.fromkeys(tied_keys, replacements[0]))

    @cached_property
    def files_hash(self) -> str:
        return hash_files(self.files)

    @cached_property
    def digest(self) -> str:
        """Identifies the starting model by content. Checkpoints store it as `model_digest`, so it must not change."""
        random_seed = self.seed if self.is_random else False
        return compute_hash(self.files_hash, serialize_architecture(self.arch), random_seed)

    def describe_base(self) -> dict[str, Any]:
        """An adapter's base_model.json, which `check_adapter_base` reads."""
        return {
            "architecture": serialize_architecture(self.base_arch),
            "files_hash": hash_files(self.base_files) if self.is_adapter else self.files_hash,
            "file_stats": get_file_stats(self.base_files),
        }

    def check_adapter_base(self, adapter_directory: Path) -> None:
        """Reject a base model that has been replaced since the adapter was trained, if the adapter describes it."""
        expected = read_json(adapter_directory / "base_model.json")
        if not expected:
            return
        has_same_architecture = expected["architecture"] == serialize_architecture(self.base_arch)
        if not has_same_architecture or has_changed(self.base_files, expected["file_stats"], expected["files_hash"]):
            raise UserError(
                f"{self.base_name} has changed since the adapter {adapter_directory} was trained on it. Use the "
                "adapter's merged model, final/, or set base_model_name_or_path in its adapter_config.json to the "
                "original base. An extended run keeps that as final_step_N/."
            )

    def check_unchanged(self) -> None:
        """Call before frozen weights are read again at the end of a run. `digest` must have been read at its start."""
        if has_changed(self.files, self.file_stats, self.files_hash):
            raise UserError(
                f"{self.directory} has changed during this run, so its adapter cannot be merged. "
                "Restore the model, then run the same command."
            )

    def has_tensor(self, key: str) -> bool:
        return key in self.tensors

    @cached_property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """By name in model.py, without adapters."""
        with torch.device("meta"):
            model = Transformer(self.arch, torch.float32)
        return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}

    @property
    def custom_keys(self) -> list[str]:
        """The keys of the parameters that a fork has added to model.py."""
        return [to_hf_key(name) for name in self.parameter_shapes if is_custom_parameter(name)]

    def validate_parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return `parameter_shapes`, after checking that the files hold exactly those parameters."""
        shapes = {to_hf_key(name): shape for name, shape in self.parameter_shapes.items()}
        # A new score head is initialised, and so is a custom parameter unless config.json says that it was saved.
        optional_keys = {SCORE_KEY, *self.custom_keys} - set(self.config.get("custom_parameters", []))
        for key, shape in shapes.items():
            if key not in self.tensors:
                if not self.is_random and key not in optional_keys:
                    raise UserError(f"{self.directory}: the weights have no {key}.")
            elif self.tensors[key].shape != shape:
                raise UserError(
                    f"{self.directory}: {key} has shape {list(self.tensors[key].shape)}, "
                    f"but config.json implies {list(shape)}."
                )
        for key in sorted({*self.tensors, *self.adapter.low_rank, *self.adapter.token_rows} - set(shapes)):
            self.check_unused_tensor(key)
        return dict(self.parameter_shapes)

    def check_unused_tensor(self, key: str) -> None:
        """Reject a stored tensor that the model has no parameter for, unless dropping it changes nothing."""
        if key.endswith("rotary_emb.inv_freq"):
            return
        if key != LM_HEAD_KEY or key not in self.tensors or key in self.adapter.low_rank:
            raise UserError(f"{self.directory}: the weights have {key}, which is not a parameter in model.py.")
        sampled_rows = slice(0, 64)
        head = self.tensors[LM_HEAD_KEY].read_rows(sampled_rows)
        embeddings = self.tensors[EMBEDDING_KEY].read_rows(sampled_rows)
        if not self.arch.scalar_head and not torch.equal(head, embeddings):
            raise UserError(f"{self.directory}: tie_word_embeddings is set, but lm_head differs from the embeddings.")

    def read(self, key: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """`rows` of a weight, with the adapter merged. A weight that no file holds is initialised from `seed`."""
        rows = rows or slice(0, shape[0])
        if key in self.tensors:
            weight = self.tensors[key].read_rows(rows)
        else:
            weight = make_initial_weight(self.arch, key, shape, self.seed)[rows]
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise UserError(f"{self.directory}: {key} is quantised ({weight.dtype}). Use the unquantised model.")
        return self.adapter.apply(key, weight, rows)


def make_classifier_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model with one score in place of logits."""
    class_prefix = get_family(config).prefix
    if config["model_type"] in MULTIMODAL_TEXT_FAMILIES.values():  # without it, the name is the multimodal model's
        class_prefix += "Text"
    return config | {
        "architectures": [class_prefix + "ForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
    }


def has_changed(paths: list[Path], expected_stats: list[list[int]], expected_hash: str) -> bool:
    if get_file_stats(paths) == expected_stats:
        return False
    return not all(path.exists() for path in paths) or hash_files(paths) != expected_hash
