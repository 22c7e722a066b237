"""The memory plan, activation checkpointing, a 4-bit base, and an 8-bit optimizer."""

import math
import subprocess
import sys

import pytest
import torch
from helpers import (
    IN_ORDER,
    REWARD,
    ROOT,
    assert_matches_plain_loop,
    assert_same_run,
    compute_hf_logps,
    compute_logps,
    copy_interrupted_run,
    load_model,
    make_model,
    make_random_sequences,
    read_metrics,
    run_plain_loop,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import model as model_module
from bench.memory import MODEL_CONFIGS, describe_gpus, plan_run, track_peak_bytes
from errors import UserError
from launch import launch
from pretrained.architecture import read_architecture
from train_dpo import Settings

LLAMA_8B = read_architecture(MODEL_CONFIGS["Llama 3.1 8B"])
SET_CHECKPOINT_THRESHOLDS = """from run.memory_plan import MemoryPlan
MemoryPlan.get_checkpoint_thresholds = lambda *_: [90, 120]
"""


@pytest.fixture(scope="module")
def quantizable(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("quantizable"), "Qwen2", hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize(
    "settings, gpu_count, gpu_gib",
    [(dict(lora_rank=16), 1, 24), (dict(lora_rank=16, quantize=True), 1, 12), ({}, 4, 48)],
)
def test_llama_8b_fits_with_default_settings(settings, gpu_count, gpu_gib):
    cfg, plan = plan_run(Settings(**settings), LLAMA_8B, describe_gpus(gpu_count, gpu_gib), 4000)
    assert plan.fits()
    assert plan.count_checkpointed_layers() > 0
    assert cfg.micro_batch_tokens < 4000


def test_run_that_cannot_fit_is_refused_with_remedies():
    hardware = describe_gpus(1, 24)
    with pytest.raises(UserError, match="needs 13.* GB.*with lora_rank=16, or quantize=True.*, or (8|16) GPUs"):
        plan_run(Settings(), LLAMA_8B, hardware, 4000)
    with pytest.raises(UserError, match="rows of at most"):
        plan_run(Settings(lora_rank=16), LLAMA_8B, hardware, 30000)
    cfg, _ = plan_run(Settings(ac_mode="none", micro_batch_tokens=77), LLAMA_8B, hardware, 4000)
    assert (cfg.ac_mode, cfg.micro_batch_tokens) == ("none", 77)


def test_plan_includes_flash_attentions_key_copies():
    _, plan = plan_run(Settings(lora_rank=16, micro_batch_tokens=12288), LLAMA_8B, describe_gpus(1, 80), 1000)
    assert plan.estimate.bytes_per_key_copy == 24 * 1024
    with_copies = plan.estimate.get_peak_bytes(12288, 0, token_budget=12288)
    without_copies = plan.estimate.get_peak_bytes(12288, 0, token_budget=0)
    assert with_copies - without_copies + plan.estimate.logits_bytes == pytest.approx(4.8e9, rel=0.01)


@pytest.mark.parametrize("settings, gpu_gib, max_row_tokens", [({}, 10, 20000), (dict(lora_rank=16), 6, 500)])
def test_plan_is_close_to_torchs_memory_tracker(settings, gpu_gib, max_row_tokens):
    arch = read_architecture(MODEL_CONFIGS["Qwen3 0.6B"] | {"num_hidden_layers": 6})
    hardware = describe_gpus(1, gpu_gib)
    cfg, plan = plan_run(Settings(**settings), arch, hardware, max_row_tokens)
    tracked_bytes = track_peak_bytes(cfg, plan, arch, hardware)
    assert plan.get_peak_bytes() == pytest.approx(tracked_bytes, rel=0.15)
    assert tracked_bytes <= plan.usable_bytes


def test_only_large_micro_batches_use_activation_checkpointing(train, tiny, monkeypatch):
    token_counts = []
    checkpoint = model_module.checkpoint

    def record_checkpoint(layer, x, *args, **options):
        token_counts.append(len(x))
        return checkpoint(layer, x, *args, **options)

    monkeypatch.setattr(model_module, "checkpoint", record_checkpoint)
    train("dpo")
    assert not token_counts

    monkeypatch.setattr("run.memory_plan.MemoryPlan.get_checkpoint_thresholds", lambda *_: [90, 120])
    settings = dict(micro_batch_tokens=1, **IN_ORDER)
    expected = run_plain_loop(tiny, "dpo")
    assert_matches_plain_loop(train("dpo", **settings), expected)
    assert min(token_counts) > 80
    assert 0 < len(token_counts) < 2 * 18

    settings |= dict(config=SET_CHECKPOINT_THRESHOLDS, custom_sharded_layers="q_proj,mlp", reshard_after_forward=True)
    assert_matches_plain_loop(train.on_ranks(2, [("dpo", settings)])[0], expected)


def test_4_bit_base_equals_peft(quantizable):
    _, model = load_model(quantizable, lora_rank=2, quantize=True)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    hf_base = AutoModelForCausalLM.from_pretrained(quantizable, quantization_config=config, device_map="cpu")
    peft_model = get_peft_model(hf_base, LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")).train()
    parameter_pairs = []
    for name, parameter in model.get_trainable_parameters().items():
        peft_parameter = hf_base.model.get_parameter(name.replace("adapter.", "") + ".default.weight")
        peft_parameter.data.copy_(parameter.data.normal_(0, 0.1))
        parameter_pairs.append((parameter, peft_parameter))

    sequences = make_random_sequences(0)
    actual = compute_logps(model, sequences)
    expected = compute_hf_logps(peft_model, sequences)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-3)
    (actual.mean() + expected.mean()).backward()
    for parameter, peft_parameter in parameter_pairs:
        torch.testing.assert_close(parameter.grad, peft_parameter.grad, rtol=1e-3, atol=1e-3)
    assert model.layers[0].mlp.up_proj.weight.nbytes == 64 * 128 // 2


def test_4_bit_base_in_every_script_and_on_two_ranks(train, quantizable, pairs):
    common = dict(model=quantizable, lora_rank=2, quantize=True, eval_data=pairs, max_steps=2)
    jobs = [(script, common | dict(config=REWARD)) for script in ("sft", "dpo", "reward", "online_dpo", "grpo")]
    single_runs = [train(script, **settings) for script, settings in jobs]
    bf16_job = ("dpo", common | dict(dtype="bfloat16", reshard_after_forward=True))
    *sharded_runs, bf16_run = train.on_ranks(2, [*jobs, bf16_job])
    for sharded_run, single_run in zip(sharded_runs, single_runs, strict=True):
        assert_same_run(sharded_run, single_run, 1e-3)

    sft_run, dpo_run, *_ = single_runs
    for run in (dpo_run, bf16_run):
        assert read_metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    served = launch("eval", model=sft_run / "final", data=pairs, dtype="float32", cache_dir=train.defaults["cache_dir"])
    assert served.metrics["loss"] == pytest.approx(read_metrics(sft_run)[-1]["eval/loss"], rel=1e-5)
    with pytest.raises(UserError, match="4-bit base"):
        train("sft", model=sft_run / "adapter")


def test_8_bit_adamw_follows_adamw_and_resumes(train, quantizable, tmp_path):
    settings = dict(model=quantizable, epochs=2, save_every=2, keep_checkpoints=9)
    config = (ROOT / "examples/adamw8bit.py").read_text()
    run = train("sft", config, **settings)
    expected_losses = [line["loss"] for line in read_metrics(train("sft", **settings))]
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(expected_losses, rel=5e-3)
    assert_same_run(train("sft", config, out_dir=copy_interrupted_run(run, tmp_path / "interrupted"), **settings), run)


def test_samples_of_a_long_prompt_share_one_forward_pass(train, tmp_path, monkeypatch):
    data = tmp_path / "long.txt"
    data.write_text("".join(f"{i} {'q ' * 400}\n" for i in range(2)))
    token_counts = []
    forward = model_module.Transformer.forward

    def record_training_forward(model, tokens, *args):
        if torch.is_grad_enabled():
            token_counts.append(len(tokens))
        return forward(model, tokens, *args)

    monkeypatch.setattr(model_module.Transformer, "forward", record_training_forward)
    train("grpo", REWARD, data=data, batch_size=1, num_samples=8, max_len=2048, max_steps=2, micro_batch_tokens=0)
    assert len(token_counts) == 2
    assert min(token_counts) > 512  # the default token budget in fp32


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_peak_memory_excludes_the_launching_process():
    command = [sys.executable, "-c", "from run.log import get_peak_memory_gb; print(get_peak_memory_gb())"]
    baseline_gb = float(subprocess.check_output(command, cwd=ROOT))
    gigabyte = torch.ones(2**28)
    assert float(subprocess.check_output(command, cwd=ROOT)) < baseline_gb + 0.1 < gigabyte.nbytes / 1e9
