"""The baseline's side of a comparison: TRL for training and data preparation, and transformers for generation."""

import os
import statistics
from typing import Any
from unittest.mock import patch

import torch
import transformers
import trl

from bench.rows import read_jsonl
from bench.speed.timing import Timings, compute_throughput, record_duration
from bench.speed.torchtune_sft import measure_torchtune_sft
from bench.speed.trl_trainer import COMPUTE_DTYPE, CPU_CONTINUOUS_BATCHING, get_trainer_arguments, load_hf_model
from bench.speed.workload import GRPO_NUM_SAMPLES, Job, Result, Workload
from files import write_json
from ops import distributed
from ops.hardware import has_fast_bfloat16
from packing import in_batches
from run.log import get_peak_memory_gb


class StepTimer(transformers.TrainerCallback):
    def __init__(self, timings: Timings) -> None:
        self.timings = timings

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.timings.start_first_step()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.timings.end_step()


def count_timed_rows(workload: Workload, trainer: Any) -> float:
    if not workload.baseline.trainer_config.get("packing"):
        return workload.timed_steps * workload.batch_size
    # A packed sample is not a row, so count rows by the timed share of the tokens.
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    samples_per_step = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps
    timed_lengths = lengths[workload.warmup_steps * samples_per_step :]
    return workload.row_count * sum(timed_lengths) / sum(lengths)


def measure_training(job: Job) -> Result:
    workload = job.workload
    trainer_class, arguments = get_trainer_arguments(job)
    timings = Timings()
    compute_reference = trl.DPOTrainer.compute_ref_log_probs
    reward = arguments.get("reward_funcs")
    scores: list[float] = []

    def compute_reference_with_timer(*args: Any, **kwargs: Any) -> Any:
        # TRL precomputes outside of autocast, which would be slower than nanoalign's pass for no good reason.
        autocast = torch.autocast(distributed.get_device().type, torch.bfloat16, enabled=has_fast_bfloat16())
        with record_duration(timings.reference_seconds), autocast:
            return compute_reference(*args, **kwargs)

    def record_scores(**kwargs: Any) -> list[float]:
        assert reward
        new_scores = reward(**kwargs)
        scores.extend(new_scores)
        return new_scores

    if workload.task == "grpo":
        arguments["reward_funcs"] = record_scores
    with patch.object(trl.DPOTrainer, "compute_ref_log_probs", compute_reference_with_timer):
        trainer = trainer_class(**arguments, callbacks=[StepTimer(timings)])
        trainer.train()
    result = compute_throughput(timings, workload.warmup_steps, count_timed_rows(workload, trainer))
    if workload.task == "grpo":
        timed_groups = in_batches(scores, GRPO_NUM_SAMPLES)[workload.warmup_steps * workload.batch_size :]
        result["tie_share"] = statistics.fmean(min(group) == max(group) for group in timed_groups)
    return result


def measure_preparation(job: Job) -> Result:
    """A TRL trainer tokenizes its dataset in its constructor."""
    trainer_class, arguments = get_trainer_arguments(job)
    timings = Timings()
    timings.start_first_step()
    trainer = trainer_class(**arguments)
    timings.end_step()
    return compute_throughput(timings, warmup_steps=0, item_count=len(trainer.train_dataset))


def generate_padded(model: Any, inputs: Any, eos_token_id: int, max_new_tokens: int) -> int:
    """Sample with one batched `generate`. Returns the number of sampled tokens, without padding."""
    sequences = model.generate(**inputs.to(model.device), do_sample=True, top_k=0, max_new_tokens=max_new_tokens)
    token_count = 0
    for completion in sequences[:, inputs["input_ids"].shape[1] :].tolist():
        if eos_token_id in completion:
            token_count += completion.index(eos_token_id) + 1
        else:
            token_count += len(completion)
    return token_count


def generate_continuously(model: Any, inputs: Any, eos_token_id: int, max_new_tokens: int) -> int:
    """Sample with continuous batching. Returns the number of sampled tokens."""
    prompts = []
    for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True):
        prompts.append(ids[mask.bool()].tolist())
    cache_sizes = {}
    if not torch.cuda.is_available():
        block_size = CPU_CONTINUOUS_BATCHING["block_size"]
        block_count = sum(len(prompt) + max_new_tokens + block_size for prompt in prompts) // block_size
        cache_sizes = CPU_CONTINUOUS_BATCHING | {"num_blocks": block_count}
    outputs = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(
            do_sample=True, top_k=0, max_new_tokens=max_new_tokens, eos_token_id=eos_token_id
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**cache_sizes),
        progress_bar=False,
    )
    return sum(len(output.generated_tokens) for output in outputs.values())


def measure_generation(job: Job) -> Result:
    workload = job.workload
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    model = load_hf_model(workload, COMPUTE_DTYPE)
    prompts = [row["prompt"] for row in read_jsonl(job.data_path)]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    generate = generate_continuously if workload.baseline.continuous_batching else generate_padded
    timings = Timings()
    timings.start_first_step()
    token_count = generate(model, inputs, tokenizer.eos_token_id, workload.max_new_tokens)
    timings.end_step()
    return compute_throughput(timings, warmup_steps=0, item_count=token_count)


def run_job(job: Job) -> None:
    """Write `job.result_path`."""
    baseline = job.workload.baseline
    torch.backends.cuda.enable_cudnn_sdp(baseline.cudnn_attention)
    # With torch_compile: compile each layer once, for any sequence length.
    os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "1"
    os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "1"

    if job.workload.task == "generate":
        result = measure_generation(job) | {"library": f"transformers {transformers.__version__}"}
    elif job.workload.task == "prepare":
        result = measure_preparation(job) | {"library": f"trl {trl.__version__}"}
    elif "torchtune" in baseline.requirements:
        result = measure_torchtune_sft(job) | {"library": baseline.requirements.split()[0].replace("==", " ")}
    else:
        result = measure_training(job) | {"library": f"trl {trl.__version__}"}
    result["peak_gb"] = max(distributed.all_gather_object(get_peak_memory_gb()))
    if distributed.get_rank() == 0:
        write_json(job.result_path, result)
