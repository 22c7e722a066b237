"""Models and rows that need no large download: random weights in real shapes, and random words."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file

from bench.commands import INSTRUCT_MODEL
from bench.rows import JsonRow
from bench.speed.workload import Workload
from files import atomic_write, read_json, write_json
from formats.template import CHATML
from ops import distributed
from pretrained.tokenizer import load_tokenizer

VOCAB_SIZE = 128256
PAD_TOKEN_ID = 0
EOS_TOKEN_ID = 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
RESERVED_WORDS = [*SPECIAL_TOKENS, "user", "assistant"]

# Message lengths in tokens are log-normal.
MEDIAN_PROMPT_TOKENS = 150
MEDIAN_COMPLETION_TOKENS = 250
LOG_LENGTH_SIGMA = 0.6
MAX_MESSAGE_TOKENS = 1000

MEAN_SAMPLED_TOKENS = 400
INITIALIZER_RANGE = 0.02

QWEN3_5_CONFIG = {  # the language model of Qwen3.5-0.8B
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": EOS_TOKEN_ID,
}


def write_tokenizer(directory: Path) -> None:
    """One token for each word."""
    words = RESERVED_WORDS + [f"w{index}" for index in range(len(RESERVED_WORDS), VOCAB_SIZE)]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=words[len(RESERVED_WORDS)]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL_TOKENS[PAD_TOKEN_ID],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHATML,
    }
    write_json(directory / "tokenizer_config.json", tokenizer_config)


def make_stopping_weights(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Random bf16 weights that sample EOS with probability 1 / MEAN_SAMPLED_TOKENS, so lengths have a long tail.

    Plain random weights never end a completion. Here every embedding is dominated by hidden dimension 0, and only
    the EOS row of lm_head reads that dimension.
    """
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    kv_size = hidden_size // config["num_attention_heads"] * config["num_key_value_heads"]
    layer_shapes = {
        "self_attn.q_proj": (hidden_size, hidden_size),
        "self_attn.k_proj": (kv_size, hidden_size),
        "self_attn.v_proj": (kv_size, hidden_size),
        "self_attn.o_proj": (hidden_size, hidden_size),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
    }
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (VOCAB_SIZE, hidden_size),
        "model.norm": (hidden_size,),
        "lm_head": (VOCAB_SIZE, hidden_size),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}

    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weight = torch.ones(shape, dtype=torch.bfloat16, device=distributed.get_device())
        if len(shape) == 2:
            weight.normal_(std=INITIALIZER_RANGE)
        weights[f"{name}.weight"] = weight.cpu()
    weights["model.embed_tokens.weight"][:, 0] = 1000
    weights["lm_head.weight"][:, 0] = 0
    # After the final norm, dimension 0 is sqrt(hidden_size) and all other logits are near 0.
    eos_logit = math.log(VOCAB_SIZE / MEAN_SAMPLED_TOKENS)
    weights["lm_head.weight"][EOS_TOKEN_ID, 0] = eos_logit / math.sqrt(hidden_size)
    return weights


def write_model_once(directory: Path, shape: dict[str, Any], stops: bool) -> None:
    """A Llama model directory. Unless it `stops`, it has no weight file, and each side draws its own weights."""
    if directory.exists():
        return
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "initializer_range": INITIALIZER_RANGE,
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "pad_token_id": PAD_TOKEN_ID,
        "eos_token_id": EOS_TOKEN_ID,
    } | shape
    with atomic_write(directory) as temporary_directory:
        write_json(temporary_directory / "config.json", config)
        write_tokenizer(temporary_directory)
        if stops:
            save_file(make_stopping_weights(config), temporary_directory / "model.safetensors", {"format": "pt"})


def write_qwen3_5_once(directory: Path) -> None:
    """With no weight file, and with SmolLM2's tokenizer, so that rows have the same tokens as in other workloads."""
    if directory.exists():
        return
    with atomic_write(directory) as temporary_directory:
        write_json(temporary_directory / "config.json", QWEN3_5_CONFIG)
        for name, content in load_tokenizer(INSTRUCT_MODEL).files.items():
            (temporary_directory / name).write_bytes(content)
        tokenizer_config = read_json(temporary_directory / "tokenizer_config.json")
        tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(temporary_directory / "tokenizer_config.json", tokenizer_config)


def make_random_rows(workload: Workload) -> list[JsonRow]:
    """Rows of random words: prompts with completions if `workload.dataset` is "dialogues", or else pairs."""
    rng = np.random.default_rng(0)

    def make_messages(role: str, median_tokens: int) -> list[dict[str, str]]:
        length = min(int(median_tokens * rng.lognormal(0, LOG_LENGTH_SIGMA)), MAX_MESSAGE_TOKENS)
        token_ids = rng.integers(len(RESERVED_WORDS), VOCAB_SIZE, length)
        return [{"role": role, "content": " ".join(f"w{token_id}" for token_id in token_ids)}]

    rows = []
    for _ in range(workload.row_count):
        row = {"prompt": make_messages("user", MEDIAN_PROMPT_TOKENS)}
        if workload.dataset == "dialogues":
            row["completion"] = make_messages("assistant", MEDIAN_COMPLETION_TOKENS)
        else:
            row["chosen"] = make_messages("assistant", MEDIAN_COMPLETION_TOKENS)
            row["rejected"] = make_messages("assistant", MEDIAN_COMPLETION_TOKENS)
        rows.append(row)
    return rows
