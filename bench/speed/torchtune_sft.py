"""The loop of torchtune's single-device SFT recipe, under autocast: the recipe itself has no mixed precision.

torchtune is imported inside the functions, because only a job that names it in `requirements` has it installed.
"""

from typing import Any

import torch
import transformers

from bench.speed.timing import Timings, compute_throughput
from bench.speed.trl_trainer import COMPUTE_DTYPE, load_hf_model, read_training_rows
from bench.speed.workload import LEARNING_RATE, MAX_LEN, Job, Result, Workload
from packing import in_batches

IGNORE_INDEX = -100


def load_torchtune_model(workload: Workload) -> Any:
    from torchtune.models.convert_weights import hf_to_tune
    from torchtune.models.llama3_2 import llama3_2

    hf_model = load_hf_model(workload, torch.float32)
    config = hf_model.config
    model = llama3_2(
        vocab_size=config.vocab_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        embed_dim=config.hidden_size,
        max_seq_len=MAX_LEN,
        intermediate_dim=config.intermediate_size,
        rope_base=config.rope_parameters["rope_theta"],
        scale_factor=1,
    )
    hf_weights = hf_model.model.state_dict(prefix="model.")
    weights = hf_to_tune(hf_weights, config.num_attention_heads, config.num_key_value_heads, config.hidden_size)
    model.load_state_dict(weights)
    return model


def tokenize_rows(job: Job) -> list[dict[str, list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.workload.model)
    samples = []
    for row in read_training_rows(job):
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        prompt_length = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        labels = [IGNORE_INDEX] * (prompt_length - 1) + ids[prompt_length:]
        samples.append({"tokens": ids[:-1], "labels": labels})
    return samples


def measure_torchtune_sft(job: Job) -> Result:
    from torchtune.data import padded_collate_sft
    from torchtune.modules.loss import CEWithChunkedOutputLoss

    workload = job.workload
    model = load_torchtune_model(workload)
    loss_fn = CEWithChunkedOutputLoss()
    model.set_num_output_chunks(loss_fn.num_output_chunks)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    samples = tokenize_rows(job)

    timings = Timings()
    timings.start_first_step()
    for step_samples in in_batches(samples, workload.batch_size):
        for micro_batch in in_batches(step_samples, workload.baseline.micro_batch_size):
            batch = padded_collate_sft(micro_batch)
            with torch.autocast("cpu", COMPUTE_DTYPE):
                loss_fn(model(batch["tokens"]), batch["labels"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        timings.end_step()
    return compute_throughput(timings, workload.warmup_steps, workload.timed_steps * workload.batch_size)
