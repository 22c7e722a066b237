"""The CUDA paths against the CPU's and against transformers. `python -m bench.gpu_check` runs these."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    IN_ORDER,
    REWARD,
    assert_matches_plain_loop,
    assert_same_run,
    compute_dense_attention,
    compute_hf_logps,
    compute_logps,
    copy_interrupted_run,
    load_model,
    make_hybrid_model,
    make_model,
    read_metrics,
    run_plain_loop,
)
from transformers import AutoModelForCausalLM

from inference.engine import generate_completions
from inference.inference_model import INFERENCE_MODEL_CACHE
from inference.kv_cache import PagedKVCache
from inference.sequence import Request
from model import to_hf_key
from ops import hardware
from ops.attention import make_tree_attention
from ops.cuda_graph import CudaGraphCache
from packing import Tokens, build_tree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
both_families = pytest.mark.parametrize("model_directory", ["mistral", "qwen3.5"], indirect=True)


@pytest.fixture
def model_directory(request, tmp_path):
    if getattr(request, "param", None) == "qwen3.5":
        return make_hybrid_model(tmp_path / "model", head_dim=64, initializer_range=0.1)
    return make_model(tmp_path / "model", "Mistral", head_dim=64, sliding_window=300)


@pytest.fixture
def switch_to_cpu(monkeypatch):
    def switch():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        hardware.detect_hardware.cache_clear()

    yield switch
    hardware.detect_hardware.cache_clear()


def make_long_sequences(seed):
    """Two prompts with three completions each, which span several blocks of attention."""
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(3, 350, rng.integers(100, 400)) for _ in range(2)]
    sequences = []
    for prompt in prompts * 3:
        ids = np.append(prompt, rng.integers(3, 350, rng.integers(5, 300))).astype(np.int32)
        sequences.append(Tokens(ids, np.arange(len(ids)) >= len(prompt)))
    return sequences


def read_metric(output_directory, name):
    return [line[name] for line in read_metrics(output_directory)]


@pytest.mark.parametrize(
    "settings",
    [{}, dict(compile=True), dict(lora_rank=2, ac_mode="full"), dict(cpu_offload=True, ref_mem_strategy="offload")],
)
def test_dpo_equals_the_cpu(train, model_directory, switch_to_cpu, settings):
    fp32_run = train("dpo", model=model_directory, **settings)
    bf16_run = train("dpo", model=model_directory, dtype="bfloat16", **settings)
    if torch.distributed.is_initialized():  # offloading started a group, which the next test must not inherit
        torch.distributed.destroy_process_group()
    switch_to_cpu()
    cpu_run = train("dpo", model=model_directory, lora_rank=settings.get("lora_rank", 0))
    for name in ("loss", "grad_norm"):
        assert read_metric(fp32_run, name) == pytest.approx(read_metric(cpu_run, name), rel=1e-3)
    assert read_metric(bf16_run, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("script, settings", [("online_dpo", dict(compile=True)), ("reward", {}), ("sft", {})])
def test_other_scripts_equal_the_cpu(train, model_directory, switch_to_cpu, script, settings):
    config = "def reward(prompts, completions, rows): return [sum(map(ord, text)) for text in completions]"
    gpu_run = train(script, config, model=model_directory, save_every=1, **settings)
    switch_to_cpu()
    cpu_run = train(script, config, model=model_directory)
    assert read_metric(gpu_run, "grad_norm") == pytest.approx(read_metric(cpu_run, "grad_norm"), rel=1e-3)


def test_4_bit_base_equals_the_cpu(train, tmp_path, switch_to_cpu):
    directory = make_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    gpu_run = train("dpo", model=directory, lora_rank=2, quantize=True)
    switch_to_cpu()
    cpu_run = train("dpo", model=directory, lora_rank=2, quantize=True)
    assert read_metric(gpu_run, "grad_norm") == pytest.approx(read_metric(cpu_run, "grad_norm"), rel=1e-2)


@pytest.mark.parametrize(
    "sequence_count, sliding_window, head_dim", [(6, None, 64), (6, 50, 96), (6, 300, 256), (0, None, 128)]
)
def test_flash_attention_equals_dense_attention(sequence_count, sliding_window, head_dim):
    sequences = [sequence.ids for sequence in make_long_sequences(1)[:sequence_count]]
    tree = build_tree(sequences, [False] * sequence_count)
    if not sequences:
        tree.paths = [np.arange(len(tree.tokens))]  # the dummy sequence of an empty micro-batch
    torch.manual_seed(0)
    *inputs, grad_output = (torch.randn(len(tree.tokens), heads, head_dim).cuda().bfloat16() for heads in (4, 2, 2, 4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual = make_tree_attention(
        tree, np.arange(len(tree.tokens)), sliding_window, head_dim, grad_output.device, torch.bfloat16
    )(*inputs)
    expected = compute_dense_attention(tree, sliding_window, *(tensor.float() for tensor in inputs)).bfloat16()
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad_output)],
        [expected, *torch.autograd.grad(expected, inputs, grad_output)],
        rtol=0.02,
        atol=0.03,
    )


@both_families
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradient_equals_transformers(model_directory, dtype):
    _, model = load_model(model_directory, dtype=dtype, compile=True)
    hf_model = AutoModelForCausalLM.from_pretrained(model_directory)
    hf_parameters = [hf_model.get_parameter(to_hf_key(name)) for name, _ in model.named_parameters()]
    sequences = make_long_sequences(0)

    def compute_flat_gradient(logps, parameters):
        return torch.cat([gradient.flatten().cpu() for gradient in torch.autograd.grad(logps.sum(), parameters)])

    actual = compute_flat_gradient(compute_logps(model, sequences), list(model.parameters()))
    expected = compute_flat_gradient(compute_hf_logps(hf_model, sequences), hf_parameters)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = compute_flat_gradient(compute_hf_logps(hf_model, sequences), hf_parameters)
    tolerance = 1e-4 * expected.norm() if dtype == "float32" else 1.5 * (autocast - expected).norm()
    assert (actual - expected).norm() < tolerance


@both_families
def test_new_batches_neither_recompile_nor_synchronize(model_directory):
    _, model = load_model(model_directory, dtype="bfloat16", compile=True)
    compute_logps(model, make_long_sequences(0)).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for seed in range(1, 6):
                compute_logps(model, make_long_sequences(seed)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "settings", [dict(dtype="float32"), dict(dtype="bfloat16"), dict(dtype="bfloat16", compile=True, lora_rank=2)]
)
@both_families
@torch.no_grad()
def test_greedy_decoding_picks_transformers_likeliest_tokens(model_directory, settings, monkeypatch):
    """In bf16, the second rollout replays the first one's CUDA graphs on a KV cache at another address."""
    cfg, model = load_model(model_directory, max_new_tokens=60, temperature=0.0, **settings)
    hf_model = AutoModelForCausalLM.from_pretrained(model_directory)
    tolerance = 1e-3 if cfg.dtype == "float32" else 0.3
    old_caches = []
    monkeypatch.setattr(PagedKVCache, "release", lambda cache: old_caches.append(cache))
    for first_id in (5, 6):
        prompts = [np.arange(first_id, 9 + 28 * i, dtype=np.int32) for i in range(12)] * 2
        completions, _ = generate_completions(
            cfg, model, [Request(prompt, ()) for prompt in prompts], range(0, 350, 20)
        )
        assert len({len(completion.token_ids) for completion in completions}) > 3
        for prompt, (token_ids, logps, _) in zip(prompts, completions, strict=True):
            logits = hf_model(torch.tensor([[*prompt, *token_ids]]).long()).logits[0, len(prompt) - 1 : -1]
            steps = range(len(token_ids))
            assert (logits.amax(1) - logits[steps, token_ids]).max() < tolerance
            np.testing.assert_allclose(logps, logits.log_softmax(1)[steps, token_ids], atol=tolerance)
    assert len({cache.storage.data_ptr() for cache in old_caches}) == 2
    if cfg.dtype == "bfloat16" and not model.arch.deltanet:  # graphs of recurrent states last for one rollout
        assert INFERENCE_MODEL_CACHE[model].cuda_graphs.entries


def test_failed_graph_capture_is_ended():
    def fail():
        raise ValueError("failed")

    with pytest.raises(ValueError, match="failed"):
        CudaGraphCache().capture(fail)
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_two_ranks_train_sample_and_resume(train, tiny, tmp_path):
    """With one GPU, the ranks share it."""
    settings = dict(save_every=2, keep_checkpoints=9, **IN_ORDER)
    jobs = [("dpo", settings), ("dpo", settings | dict(reshard_after_forward=True)), ("grpo", dict(config=REWARD))]
    *dpo_runs, grpo_run = train.on_ranks(2, jobs)
    interrupted = copy_interrupted_run(dpo_runs[0], tmp_path / "interrupted")
    dpo_runs += train.on_ranks(2, [("dpo", settings | dict(out_dir=interrupted))])
    for output_directory in dpo_runs:
        assert_matches_plain_loop(output_directory, run_plain_loop(tiny, "dpo"))
    assert_same_run(grpo_run, train("grpo", REWARD), 1e-3)


def test_two_ranks_with_bf16_compile_and_uneven_micro_batches(train, model_directory):
    settings = dict(model=model_directory, dtype="bfloat16", batch_size=3, micro_batch_tokens=16, show_samples=0)
    config = "import gpu_simulation\ngpu_simulation.ignore_dynamo_warning()"
    (actual,) = train.on_ranks(2, [("dpo", settings | dict(compile=True, config=config))])
    expected = train("dpo", **settings)
    assert read_metric(actual, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    assert read_metric(actual, "grad_norm")[0] == pytest.approx(read_metric(expected, "grad_norm")[0], rel=0.05)
