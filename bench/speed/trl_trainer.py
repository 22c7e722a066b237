"""Building the TRL trainer that does the same work as a nanoalign script.

As in nanoalign, trained weights are fp32, and frozen ones (a reference, LoRA's base) are in the compute dtype.
"""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers

from bench.rows import JsonRow, read_jsonl
from bench.speed import episodes, rewards, trl_episodes
from bench.speed.workload import GRPO_NUM_SAMPLES, LEARNING_RATE, MAX_LEN, Job, Workload
from ops import distributed
from ops.hardware import has_fast_bfloat16

COMPUTE_DTYPE = torch.bfloat16 if has_fast_bfloat16() else torch.float32

# Task -> the module and the prefix of its Trainer and Config classes.
TRAINERS = {
    "sft": ("trl", "SFT"),
    "dpo": ("trl", "DPO"),
    "prepare": ("trl", "DPO"),
    "reward": ("trl", "Reward"),
    "online_dpo": ("trl.experimental.online_dpo", "OnlineDPO"),
    "grpo": ("trl", "GRPO"),
}
# transformers sizes its paged cache from the GPU's free memory. On a CPU the sizes must be given.
CPU_CONTINUOUS_BATCHING = {"block_size": 32, "num_blocks": 512, "max_batch_tokens": 256}


def load_hf_model(workload: Workload, dtype: torch.dtype) -> Any:
    """A model directory with no weight files gives random weights, as it does in nanoalign."""
    device = distributed.get_device()
    config = transformers.AutoConfig.from_pretrained(workload.model)
    model_class = transformers.AutoModelForCausalLM
    if workload.task == "reward":
        model_class = transformers.AutoModelForSequenceClassification
        config.num_labels = 1
    directory = Path(workload.model)
    if directory.is_dir() and not any(directory.glob("*.safetensors")):
        with device:
            return model_class.from_config(config, dtype=dtype)
    if workload.quantize:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        return model_class.from_pretrained(workload.model, dtype=dtype, quantization_config=nf4, device_map=str(device))
    return model_class.from_pretrained(workload.model, config=config, dtype=dtype).to(device)


def count_padded_characters(row: JsonRow) -> int:
    """The length of the prompt and the longest completion."""
    lengths = {}
    for column, messages in row.items():
        lengths[column] = sum(len(message["content"]) for message in messages)
    return lengths.pop("prompt") + max(lengths.values())


def read_training_rows(job: Job) -> list[JsonRow]:
    workload = job.workload
    rows = read_jsonl(job.data_path)
    if workload.baseline.sort_by_length:  # no length-grouping sampler could leave less padding
        warmup_row_count = workload.warmup_steps * workload.batch_size
        warmup_rows = sorted(rows[:warmup_row_count], key=count_padded_characters, reverse=True)
        timed_rows = sorted(rows[warmup_row_count:], key=count_padded_characters, reverse=True)
        rows = warmup_rows + timed_rows
    if workload.task in ("online_dpo", "grpo"):
        for row in rows:
            row.pop("chosen", None)
            row.pop("rejected", None)
    return rows


def get_trainer_config(job: Job) -> dict[str, Any]:
    workload = job.workload
    baseline = workload.baseline
    sequences_per_step = workload.batch_size
    config: dict[str, Any] = {
        "output_dir": str(job.run_directory),
        "per_device_train_batch_size": baseline.micro_batch_size,
        "learning_rate": LEARNING_RATE,
        "max_length": MAX_LEN,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "bf16": COMPUTE_DTYPE == torch.bfloat16,
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 10**6,
    }
    if workload.task == "online_dpo":
        config["max_new_tokens"] = workload.max_new_tokens
        config["temperature"] = 1.0
    if workload.task == "grpo":
        sequences_per_step *= GRPO_NUM_SAMPLES  # its batch sizes count completions, not prompts
        config["num_generations"] = GRPO_NUM_SAMPLES
        config["max_completion_length"] = workload.max_new_tokens
        config["shuffle_dataset"] = False
        del config["max_length"]
    if baseline.continuous_batching:
        config["use_transformers_continuous_batching"] = True
        config["bf16"] = False  # it fails under autocast, and casts the trained weights to bf16 permanently
        if not torch.cuda.is_available():
            config["transformers_continuous_batching_config"] = CPU_CONTINUOUS_BATCHING
    config["gradient_accumulation_steps"] = sequences_per_step // baseline.micro_batch_size // workload.world_size
    return config | baseline.trainer_config


def get_trainer_arguments(job: Job) -> tuple[Any, dict[str, Any]]:
    """The trainer's class, and its keyword arguments with the models loaded."""
    workload = job.workload
    module_name, prefix = TRAINERS[workload.task]
    module = importlib.import_module(module_name)
    config = get_trainer_config(job)
    weight_dtype = torch.float32
    if workload.lora_rank or workload.baseline.continuous_batching:
        weight_dtype = COMPUTE_DTYPE
    arguments = {
        "model": load_hf_model(workload, weight_dtype),
        "args": getattr(module, f"{prefix}Config")(**config),
        "train_dataset": datasets.Dataset.from_list(read_training_rows(job)),
        "processing_class": transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left"),
    }
    if workload.run_episode:
        arguments["reward_funcs"] = trl_episodes.get_episode_scores
        arguments["rollout_func"] = partial(
            trl_episodes.run_rollout,
            run_episode=getattr(episodes, workload.run_episode),
            reuse_kv_cache=not workload.baseline.prefill_every_turn,
        )
    elif workload.task in ("online_dpo", "grpo"):
        arguments["reward_funcs"] = getattr(rewards, workload.reward)
    if workload.lora_rank:
        arguments["peft_config"] = peft.LoraConfig(
            r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear"
        )
    elif prefix in ("DPO", "OnlineDPO") and not config.get("precompute_ref_log_probs"):
        arguments["ref_model"] = load_hf_model(workload, COMPUTE_DTYPE)
    return getattr(module, f"{prefix}Trainer"), arguments
