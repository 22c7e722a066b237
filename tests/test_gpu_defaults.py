"""What a GPU chooses by default (bf16, torch.compile, FSDP without resharding), on CPU ranks against plain fp32."""

import itertools
import math

import bitsandbytes.functional
import gpu_simulation
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, compute_hf_logps, make_hybrid_model, make_model, read_metrics
from transformers import AutoModelForCausalLM

from bench.memory import MODEL_CONFIGS, describe_gpus
from model import to_hf_key
from ops.hardware import Hardware
from packing import Row, count_row_tokens, plan_micro_batches
from pretrained.architecture import read_architecture
from run.memory_plan import WorkloadSize, plan_memory
from shard import build_meta_model, should_reshard_after_forward
from train_dpo import Settings

TOKEN_BUDGET = 100
LORA_SCALE = 2
TUNING_MODES = {"full": {}, "lora": dict(lora_rank=4), "4-bit": dict(lora_rank=4, quantize=True)}
REWARD_WITHOUT_TIES = "def reward(prompts, completions, rows): return [sum(map(ord, text)) for text in completions]"


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """Stored in bf16, as published weights are, and wide enough to quantize."""
    directory = make_model(
        tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=128, initializer_range=0.05
    )
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(directory)
    return directory


@pytest.fixture
def make_job(base_model, tmp_path):
    """make_job(script, ...) returns (script, settings) for `train`, and the path of the recorded steps."""
    numbers = itertools.count()

    def make(script, gpu_gib=80, simulation=None, **settings):
        record_path = tmp_path / f"steps{next(numbers)}.pt"
        config = f"import gpu_simulation\ngpu_simulation.simulate({gpu_gib}, '{record_path}', **{simulation or {}})\n"
        defaults = dict(model=base_model, dtype="auto", micro_batch_tokens=TOKEN_BUDGET, shuffle=False, show_samples=0)
        if script == "grpo":
            defaults |= dict(num_samples=3, max_steps=2)
            config += REWARD_WITHOUT_TIES
        return (script, defaults | settings | {"config": config}), record_path

    yield make
    gpu_simulation.restore()
    gpu_simulation.discard_graphs()


def load_fp32_model(directory, quantize):
    hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).requires_grad_(False)
    for name, parameter in hf_model.named_parameters():
        if quantize and "_proj" in name:
            codes, state = bitsandbytes.functional.quantize_4bit(parameter.bfloat16(), blocksize=64, quant_type="nf4")
            parameter.copy_(bitsandbytes.functional.dequantize_4bit(codes, state))
    return hf_model


def compute_fp32_loss(script, hf_model, trained_weights, rows):
    """Each sequence alone through transformers, with the trained weights or adapters applied to the base."""
    parameters = {}
    for name, weight in trained_weights.items():
        if name.endswith("lora_A"):
            key = to_hf_key(name.replace("adapter.lora_A", "weight"))
            update = trained_weights[name.replace("lora_A", "lora_B")] @ weight
            parameters[key] = hf_model.get_parameter(key) + LORA_SCALE * update
        elif not name.endswith("lora_B"):
            parameters[to_hf_key(name)] = weight

    def run_policy(input_ids):
        return torch.func.functional_call(hf_model, parameters, (input_ids,))

    sequences = [sequence for row_sequences, _ in rows for sequence in row_sequences]
    logps = compute_hf_logps(run_policy, sequences)
    target_counts = torch.tensor([int(sequence.is_target.sum()) for sequence in sequences])
    if script == "sft":
        return -logps.sum() / target_counts.sum()
    if script == "dpo":
        log_ratios = logps - compute_hf_logps(hf_model, sequences)
        return -F.logsigmoid(0.1 * (log_ratios[::2] - log_ratios[1::2])).mean()
    advantages = torch.tensor(np.concatenate([values["advantage"] for _, values in rows]), dtype=torch.float32)
    summed_ratios = target_counts + logps - logps.detach()  # each token's ratio is 1, with its log-prob's gradient
    return -(advantages * summed_ratios).sum() / target_counts.sum()


def assert_steps_equal_fp32(job, record_path, is_sharded, tolerance=0.03):
    """Each step's loss and gradient, within bf16's noise. Returns the steps."""
    script, settings = job
    hf_model = load_fp32_model(settings["model"], settings.get("quantize"))
    steps = torch.load(record_path, weights_only=False)
    assert steps
    for step in steps:
        assert step["choices"] == (torch.bfloat16, True, is_sharded)
        weights = {name: weight.requires_grad_() for name, weight in step["weights"].items()}
        expected_loss = compute_fp32_loss(script, hf_model, weights, step["rows"])
        expected = torch.cat([g.flatten() for g in torch.autograd.grad(expected_loss, list(weights.values()))])
        actual = torch.cat([gradient.flatten() for gradient in step["gradients"].values()])
        assert step["loss"] == pytest.approx(expected_loss.item(), abs=5e-3), job
        assert (actual - expected).norm() < tolerance * expected.norm(), job
    return steps


def assert_plan_is_uneven(steps):
    """Some rank runs an empty micro-batch after a real one, and some step checkpoints only its later micro-batches."""
    sizes_by_rank = []
    for step in steps:
        for micro_batches in plan_micro_batches([Row(0, row[0]) for row in step["rows"]], TOKEN_BUDGET, 2):
            sizes_by_rank.append([count_row_tokens(micro_batch) for micro_batch in micro_batches])
    assert any(sizes[0] > 0 and sizes[-1] == 0 for sizes in sizes_by_rank)
    thresholds = gpu_simulation.CHECKPOINT_THRESHOLDS
    assert any(sizes[0] <= threshold < max(sizes) for sizes in sizes_by_rank for threshold in thresholds)


@pytest.mark.parametrize("mode", TUNING_MODES)
def test_two_80_gb_gpus(train, make_job, pairs, tmp_path, mode):
    settings = TUNING_MODES[mode] | dict(batch_size=3)
    cases = []
    for script, reshard in itertools.product(["sft", "dpo", "grpo"], [None, True]):
        cases.append(make_job(script, reshard_after_forward=reshard, **settings))
    settings |= dict(eval_data=pairs, eval_every=1)
    cases.append(make_job("dpo", **settings))
    cases.append(make_job("dpo", out_dir=tmp_path / "resumed", max_steps=2, **settings))
    cases.append(make_job("dpo", out_dir=tmp_path / "resumed", resume=True, **settings))
    *_, uninterrupted, _, resumed = train.on_ranks(2, [job for job, _ in cases])

    steps = [assert_steps_equal_fp32(*case, is_sharded=True) for case in cases]
    assert_plan_is_uneven(steps[0] + steps[2])
    assert read_metrics(uninterrupted)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert len(steps[-1]) == 1
    assert_same_run(resumed, uninterrupted)


def test_one_24_gb_gpu(train, make_job):
    for script, settings in itertools.product(["sft", "dpo", "grpo"], TUNING_MODES.values()):
        job, record_path = make_job(script, gpu_gib=24, max_steps=2, **settings)
        train(script, **job[1])
        assert_steps_equal_fp32(job, record_path, is_sharded=False)


@pytest.mark.parametrize("simulation", [dict(recompile=True), dict(backend="inductor")], ids=["recompile", "inductor"])
def test_two_gpus_compile_while_fsdp_holds_fp32_gradients(train, make_job, simulation):
    job, record_path = make_job("sft", simulation=simulation, batch_size=9, max_steps=1)
    train.on_ranks(2, [job])
    assert_steps_equal_fp32(job, record_path, is_sharded=True)


def test_two_gpus_with_gated_deltanet(train, make_job, tmp_path):
    directory = make_hybrid_model(tmp_path / "hybrid", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(directory)
    cases = [
        make_job("dpo", model=directory, batch_size=3, max_steps=2, reshard_after_forward=True),
        make_job("sft", model=directory, batch_size=3, max_steps=1, **TUNING_MODES["4-bit"]),
    ]
    dpo_directory, *_ = train.on_ranks(2, [job for job, _ in cases])
    for case in cases:
        assert_steps_equal_fp32(*case, is_sharded=True, tolerance=0.06)  # transformers' autocast exceeds 0.03 here too
    assert read_metrics(dpo_directory)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_4_bit_codes_survive_cudas_all_gather_copy(train, make_job):
    settings = TUNING_MODES["4-bit"] | dict(max_steps=1, compile=False)
    cases = [make_job("sft", simulation=dict(copy_like_cuda=flag), **settings) for flag in (True, False)]
    actual, expected = train.on_ranks(2, [job for job, _ in cases])
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    "hardware, expected",
    [
        (describe_gpus(2, 80), ("bfloat16", True, 12288, False)),
        (describe_gpus(2, 24), ("bfloat16", True, 6400, True)),
        (Hardware(80 * 2**30, has_fast_bfloat16=False, has_triton=False), ("float32", False, 12288, False)),
        (Hardware(64 * 2**30, device_type="cpu"), ("bfloat16", False, 1024, False)),
    ],
)
def test_automatic_choices_follow_the_hardware_description(hardware, expected):
    arch = read_architecture(MODEL_CONFIGS["Llama 3.2 1B"])
    cfg, _ = plan_memory(Settings(batch_size=64), arch, hardware, WorkloadSize(1000, 700, 2000))
    reshards = should_reshard_after_forward(build_meta_model(cfg, arch, frozen=False), cfg, hardware)
    assert (cfg.dtype, cfg.compile, cfg.micro_batch_tokens, reshards) == expected
