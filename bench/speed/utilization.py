"""Lower bounds on a workload's FLOPs and memory reads, and the rates that this machine can reach."""

from collections.abc import Sequence

import torch

from bench.speed.timing import record_duration
from bench.speed.workload import MAX_LEN, Job
from configurator import Config
from data import load_chat, prepare_dataset
from lora import get_projections
from model import Architecture, Transformer
from ops import distributed
from ops.hardware import has_fast_bfloat16
from packing import count_tree_tokens
from pretrained.architecture import read_architecture
from pretrained.weights import read_config

OFFLINE_TASKS = ("sft", "dpo", "reward")
PEAK_REPEATS = 20


def count_block_weights(arch: Architecture) -> int:
    """The number of weights in all transformer blocks' projections."""
    with torch.device("meta"):
        model = Transformer(arch, torch.float32)
    return sum(projection.weight.numel() for projection in get_projections(model).values())


def count_training_flops(job: Job) -> float:
    """The weight matmuls of an offline task's timed steps: no attention, and no token or layer computed twice."""
    workload = job.workload
    arch = read_architecture(read_config(workload.model))
    cfg = Config(model=workload.model, max_len=MAX_LEN, cache_dir=str(job.cache_directory))
    if workload.task == "sft":
        dataset = prepare_dataset(str(job.data_path), cfg, load_chat(cfg), "dialogues")
    else:
        dataset = prepare_dataset(str(job.data_path), cfg, load_chat(cfg), "pairs")

    token_count = 0
    target_count = 0
    for start in range(workload.warmup_steps * workload.batch_size, len(dataset), workload.batch_size):
        sequences = []
        for row in dataset.take(range(start, min(start + workload.batch_size, len(dataset)))):
            sequences.extend(row.answers)
        token_count += count_tree_tokens([sequence.ids[:-1] for sequence in sequences])
        target_count += sum(int(sequence.is_target.sum()) for sequence in sequences)

    forward_flops = 2.0 * token_count * count_block_weights(arch)
    if workload.task != "reward":  # a score head is negligible
        forward_flops += 2.0 * target_count * arch.hidden_size * arch.vocab_size
    pass_count = 2  # the forward pass and the gradients of activations
    if not workload.lora_rank:
        pass_count += 1  # the gradients of weights
    if workload.task == "dpo":
        pass_count += 1  # the reference's forward pass
    return pass_count * forward_flops


def count_decode_reads(arch: Architecture, prompt_lengths: Sequence[int], completion_lengths: Sequence[int]) -> int:
    """Elements read: the weights once for each token of the longest completion, and each sequence's KV cache."""
    weight_count = count_block_weights(arch) + arch.hidden_size * arch.vocab_size
    cached_token_reads = 0
    for prompt_length, completion_length in zip(prompt_lengths, completion_lengths, strict=True):
        cached_token_reads += completion_length * (prompt_length + completion_length // 2)
    return weight_count * max(completion_lengths) + cached_token_reads * arch.kv_elements_per_token


def measure_machine_peaks() -> dict[str, float]:
    """The best of several runs: FLOP/s of a large matmul in the compute dtype, and bytes/s of reading 1 GiB."""
    device = distributed.get_device()
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    matrix = torch.randn(size, size, device=device).to(dtype)
    vector = torch.ones(2**28, device=device)
    matmul_seconds: list[float] = []
    read_seconds: list[float] = []
    for _ in range(PEAK_REPEATS):
        with record_duration(matmul_seconds):
            torch.mm(matrix, matrix.T)
    for _ in range(PEAK_REPEATS):
        with record_duration(read_seconds):
            vector.sum()
    return {"flops_per_s": 2 * size**3 / min(matmul_seconds), "bytes_per_s": vector.nbytes / min(read_seconds)}
