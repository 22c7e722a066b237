"""Sampling against transformers. No schedule, padding or kernel may change a completion."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import REWARD, assert_same_run, load_model, make_hybrid_model, make_model, read_metrics, write_jsonl
from transformers import AutoModelForCausalLM

import generate
from batch import Batch, token_logps
from errors import UserError, escape_control_characters
from inference import inference_model, model_runner
from inference.cache_size import PromptSize
from inference.engine import InferenceEngine, generate_completions, sample
from inference.inference_model import INFERENCE_MODEL_CACHE, InferenceModel, convert_for_inference
from inference.kv_cache import PagedKVCache
from inference.sampler import SamplingParams, sample_tokens
from inference.scheduler import Scheduler
from inference.sequence import Request
from ops.cuda_graph import CudaGraphCache
from ops.decode_plan import BLOCK_SIZE, plan_decode
from ops.delta_rule import RecurrentState, allocate_states
from ops.paged_attention import EmbeddingBagAttention
from packing import Row, Tokens

STOP_IDS = [7, 90, 200, 301]
FREQUENT_STOP_IDS = list(range(0, 350, 12))  # completions then stop at many different lengths
REQUESTS = [Request(np.arange(5, 8 + 3 * (i // 2), dtype=np.int32), (i,)) for i in range(12)]


class EagerGraphCache(CudaGraphCache):
    """Static inputs and several steps per sync, as with CUDA graphs, but a replay calls the function again."""

    def capture(self, function):
        return function


def use_decode_path(model, path):
    """Make `sample` run this frozen model itself: "eager", with "static" shapes, or static with "triton"."""
    graphs = None if path == "eager" else EagerGraphCache()
    INFERENCE_MODEL_CACHE[model.requires_grad_(False)] = InferenceModel(model, path == "triton", graphs)


@pytest.fixture(autouse=True)
def fill_new_caches_with_nan(monkeypatch):
    """Reading a slot that was never written must not go unnoticed. Returns the caches that have been created."""
    caches = []

    def make_cache(*args):
        caches.append(PagedKVCache(*args))
        caches[-1].storage.fill_(torch.nan)
        return caches[-1]

    def allocate_nan_states(*args):
        return RecurrentState(*(tensor.fill_(torch.nan) for tensor in allocate_states(*args)))

    monkeypatch.setattr(model_runner, "PagedKVCache", make_cache)
    monkeypatch.setattr("inference.state_cache.allocate_states", allocate_nan_states)
    yield caches
    INFERENCE_MODEL_CACHE.clear()


@torch.no_grad()
def compute_hf_logits(hf_model, prompt, token_ids):
    """[len(token_ids), vocab]: the logits from which each token was sampled."""
    return hf_model(torch.tensor([[*prompt, *token_ids]]).long()).logits[0, len(prompt) - 1 : -1]


def assert_sampled_from(hf_model, cfg, requests, completions):
    """Each token is where its uniform number falls in transformers' distribution, and has transformers' log-prob."""
    for (prompt, stream), (token_ids, logps, finish_reason) in zip(requests, completions, strict=True):
        probabilities = compute_hf_logits(hf_model, prompt, token_ids).double().softmax(-1).numpy()
        steps = range(len(token_ids))
        uniforms = 1 - np.random.default_rng([0, *stream]).random(len(token_ids), np.float32)
        mass_above_uniform = probabilities.cumsum(1)[steps, token_ids] - uniforms
        assert (mass_above_uniform > -1e-4).all()
        assert (mass_above_uniform < probabilities[steps, token_ids] + 1e-4).all()
        np.testing.assert_allclose(logps, np.log(probabilities[steps, token_ids]), atol=1e-4)
        assert not set(token_ids[:-1]) & set(STOP_IDS)
        assert finish_reason == ("stop" if token_ids[-1] in STOP_IDS else "length")
        assert finish_reason == "stop" or len(token_ids) == cfg.max_new_tokens


def make_windowed_model(directory, **settings):
    layer_types = ["sliding_attention", "full_attention"]
    return make_model(directory, "Olmo3", sliding_window=21, layer_types=layer_types, **settings)


@pytest.mark.parametrize("make_directory", [make_windowed_model, make_hybrid_model])
@pytest.mark.parametrize("path", ["eager", "static"])
@pytest.mark.parametrize("seed, rollout_tokens", [(0, 10**5), (1, 700), (2, 1)])
def test_completions_equal_plain_sampling(tmp_path, seed, rollout_tokens, path, make_directory):
    """With shared and single prompts, layers of two kinds, and a cache small enough to preempt."""
    directory = make_directory(tmp_path)
    cfg, model = load_model(directory, max_new_tokens=100, rollout_tokens=rollout_tokens, micro_batch_tokens=60)
    use_decode_path(model, path)
    rng = np.random.default_rng(seed)
    system_prompt = rng.integers(3, 350, 140)
    requests = []
    for prompt_index in range(4):
        prompt = np.append(system_prompt[: seed * 70], rng.integers(3, 350, rng.integers(1, 150))).astype(np.int32)
        requests += [Request(prompt, (prompt_index, i)) for i in range(1 + 2 * (prompt_index % 3))]
    completions, _ = generate_completions(cfg, model, requests, STOP_IDS)
    assert_sampled_from(AutoModelForCausalLM.from_pretrained(directory), cfg, requests, completions)


@pytest.mark.parametrize("path", ["eager", "static"])
def test_preemption_with_recurrent_states_changes_no_token(tmp_path, monkeypatch, path):
    cfg, model = load_model(make_hybrid_model(tmp_path), max_new_tokens=150, rollout_tokens=900)
    use_decode_path(model, path)
    preempted = []
    preempt = Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *args: preempted.append(preempt(*args)))
    requests = [Request(np.arange(3 + i // 3, 80, dtype=np.int32), (i,)) for i in range(6)]
    actual = sample(cfg, model, requests, [])
    assert preempted
    use_decode_path(model, "eager")
    assert np.array_equal(actual, sample(cfg.replace(rollout_tokens=0), model, requests, []))


def test_samples_in_later_prefills_start_from_their_prompts_state(tmp_path, monkeypatch):
    cfg, model = load_model(make_hybrid_model(tmp_path), max_new_tokens=5)
    requests = [Request(np.arange(3, 3 + 3 * BLOCK_SIZE + 5, dtype=np.int32), (i,)) for i in range(4)]
    assert generate_completions(cfg, model, requests, STOP_IDS)[1] == 3 * BLOCK_SIZE + 5
    monkeypatch.setattr("inference.engine.MAX_NUM_SEQS", {"cpu": 1})
    completions, prefill_token_count = generate_completions(cfg, model, requests, STOP_IDS)
    assert prefill_token_count == 3 * BLOCK_SIZE + 4 * 5
    assert_sampled_from(AutoModelForCausalLM.from_pretrained(tmp_path), cfg, requests, completions)


@pytest.mark.parametrize("make_directory", [make_windowed_model, make_hybrid_model])
@pytest.mark.parametrize("rollout_tokens, is_static", [(10**5, False), (10**5, True), (700, False), (1, False)])
def test_appended_turns_equal_plain_sampling(tmp_path, rollout_tokens, is_static, make_directory):
    """Each turn begins inside the previous turn's last block, which a small cache may already have evicted."""
    directory = make_directory(tmp_path)
    cfg, model = load_model(directory, max_new_tokens=20, rollout_tokens=rollout_tokens)
    hf_model = AutoModelForCausalLM.from_pretrained(directory)
    prompt_sizes = [PromptSize(sequence_count=12, token_count=300, shared_token_count=0)]
    graphs = EagerGraphCache() if is_static else None
    engine = InferenceEngine(cfg, InferenceModel(model, False, graphs), prompt_sizes, STOP_IDS, cache_completions=True)
    rng = np.random.default_rng(0)
    histories = [rng.integers(3, 350, 70)] * 4
    new_token_count = 70
    for turn in range(3):
        tool_outputs = [rng.integers(3, 350, rng.integers(1, 50)) for _ in histories]
        prompts = [np.append(*parts).astype(np.int32) for parts in zip(histories, tool_outputs, strict=True)]
        requests = [Request(prompt, (turn, i)) for i, prompt in enumerate(prompts)]
        sequences = [engine.add_request(request) for request in requests]
        while engine.scheduler.has_work():
            engine.step()
        assert_sampled_from(hf_model, cfg, requests, [sequence.to_completion() for sequence in sequences])
        histories = [sequence.get_token_ids() for sequence in sequences]
        new_token_count += sum(len(tool_output) for tool_output in tool_outputs)
    if rollout_tokens == 10**5:
        assert engine.close() == new_token_count + 2 * 4  # a reply's last token is first computed in the next turn


@pytest.mark.parametrize("make_directory", [make_windowed_model, make_hybrid_model])
def test_completions_equal_plain_sampling_with_the_triton_kernel(tmp_path, monkeypatch, make_directory):
    """In Triton's interpreter. The second call reuses the first one's static inputs, with another KV cache."""
    directory = make_directory(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    cfg, model = load_model(directory, max_new_tokens=8)
    monkeypatch.setattr("inference.engine.STEPS_PER_SYNC_WITH_CUDA_GRAPHS", 4)  # the interpreter is slow
    use_decode_path(model, "triton")
    tile_sizes = []

    def record_tile_sizes(*args):
        plan = plan_decode(*args)
        tile_sizes.append(plan.work_items[:, 1].max())
        return plan

    monkeypatch.setattr(model_runner, "plan_decode", record_tile_sizes)
    for first_id in (3, 9):
        shared_prompt = np.arange(first_id, first_id + 2 * BLOCK_SIZE - 4, dtype=np.int32)
        requests = [Request(shared_prompt, (0,)), Request(shared_prompt, (1,)), Request(shared_prompt[7:9], (2,))]
        completions, prefill_token_count = generate_completions(cfg, model, requests, STOP_IDS)
        assert_sampled_from(AutoModelForCausalLM.from_pretrained(directory), cfg, requests, completions)
        assert prefill_token_count == len(shared_prompt) + 2
        assert tile_sizes[-1] == 2  # the two samples read their prompt together


def test_cached_logits_equal_a_full_forward(tmp_path, monkeypatch):
    cfg, model = load_model(make_model(tmp_path, "Mistral", sliding_window=9), max_new_tokens=12)
    logits_by_step = []

    def record_logits(logits, *args):
        logits_by_step.append(logits)
        return sample_tokens(logits, *args)

    monkeypatch.setattr(model_runner, "sample_tokens", record_logits)
    requests = sorted(REQUESTS, key=lambda request: -len(request.prompt))  # the order of the batch's rows
    completions = sample(cfg, model, requests, [])
    hf_model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for row, (prompt, _) in enumerate(requests):
        expected = compute_hf_logits(hf_model, prompt, completions[row])
        torch.testing.assert_close(torch.stack(logits_by_step)[:, row], expected, rtol=1e-4, atol=1e-4)


def test_completions_do_not_depend_on_batching(tiny):
    cfg, model = load_model(tiny, max_new_tokens=40)

    def sample_lists(cfg):
        return [token_ids.tolist() for token_ids in sample(cfg, model, REQUESTS, FREQUENT_STOP_IDS)]

    together = sample_lists(cfg)
    assert sample_lists(cfg.replace(rollout_tokens=1)) == together
    use_decode_path(model, "static")
    assert sample_lists(cfg) == together
    assert len(set(map(tuple, together))) == 12
    assert len(set(map(len, together))) > 4
    for token_ids in together:
        assert not set(token_ids[:-1]) & set(FREQUENT_STOP_IDS)
        assert token_ids[-1] in FREQUENT_STOP_IDS or len(token_ids) == 40


@pytest.mark.parametrize("path", ["eager", "static"])
@torch.no_grad()
def test_longrope_samples_like_transformers_and_trains_with_the_same_frequencies(tmp_path, path):
    rope = dict(type="longrope", short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.0, 2.0, 4.0, 8.0])
    directory = make_model(
        tmp_path, "Phi3", rope_scaling=rope, original_max_position_embeddings=64, max_position_embeddings=256
    )
    cfg, model = load_model(directory, temperature=0.0, max_new_tokens=64)
    use_decode_path(model, path)
    prompt = np.arange(5, 45, dtype=np.int32)
    (completion,), _ = generate_completions(cfg, model, [Request(prompt, ())], [])
    (short_ids,) = sample(cfg.replace(max_new_tokens=8), model, [Request(prompt, ())], [])
    assert short_ids.tolist() == completion.token_ids[:8].tolist()

    hf_model = AutoModelForCausalLM.from_pretrained(directory)
    input_ids = torch.tensor(prompt[None]).long()
    expected = hf_model.generate(input_ids, do_sample=False, max_new_tokens=64, eos_token_id=-1, use_cache=False)
    assert completion.token_ids.tolist() == expected[0, len(prompt) :].tolist()

    ids = np.append(prompt, completion.token_ids)
    batch = Batch([Row(0, [Tokens(ids, np.arange(len(ids)) >= len(prompt))])], model.device, is_sampled=True)
    np.testing.assert_allclose(token_logps(model, batch), completion.logps, atol=1e-4)


@pytest.mark.parametrize("family, score", [("Llama", 64), ("Qwen2", 70_000)])
def test_large_attention_scores_keep_their_precision_in_bf16(tmp_path, family, score):
    """Rounded to bf16, scores near 64 would have a ULP of 0.5. In fp16, the larger ones would overflow."""
    _, model = load_model(make_model(tmp_path, family), dtype="bfloat16")
    arch = model.arch
    torch.manual_seed(0)
    length = 2 * BLOCK_SIZE
    offset = score**0.5 / arch.head_dim**0.25
    q = torch.full((1, arch.num_heads, arch.head_dim), offset).bfloat16()
    k = (torch.randn(arch.num_kv_heads, length, arch.head_dim) / 8 + offset).bfloat16()
    v = torch.randn_like(k)

    cache = PagedKVCache(model, 2, use_triton=False)
    cache.k_cache[0, 1:] = k.unflatten(1, (2, -1)).transpose(0, 1)
    cache.v_cache[0, 1:] = v.unflatten(1, (2, -1)).transpose(0, 1)
    attention = EmbeddingBagAttention(
        torch.tensor([[1, 2]]), torch.tensor([length - 1]), None, arch.num_heads, arch.num_kv_heads, arch.head_dim
    )
    actual = attention(q, k[None, :, -1], v[None, :, -1], cache.k_cache[0], cache.v_cache[0])[0]
    expected = F.scaled_dot_product_attention(q[0, :, None].float(), k.float(), v.float(), enable_gqa=True)[:, 0]
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, {"top_p": 0.9}, {"top_k": 5}])
@pytest.mark.parametrize("path", ["eager", "static"])
def test_non_finite_logits_are_an_error(tiny, settings, path, fill_new_caches_with_nan):
    cfg, model = load_model(tiny, max_new_tokens=20, **settings)
    use_decode_path(model, path)

    def corrupt_cache(token_ids):
        fill_new_caches_with_nan[0].v_cache.fill_(torch.nan)

    with pytest.raises(UserError, match="not finite"):
        sample(cfg, model, [Request(np.arange(5, 30), ())], [], on_tokens=corrupt_cache)


@pytest.mark.parametrize(
    "params, weights",
    [
        (SamplingParams(1.0), [1, 4, 2, 3]),
        (SamplingParams(0.5), [1, 16, 4, 9]),
        (SamplingParams(1.0, top_k=2), [0, 4, 0, 3]),
        (SamplingParams(1.0, top_p=0.75), [0, 4, 2, 3]),
        (SamplingParams(0.0), [0, 1, 0, 0]),
    ],
)
def test_sampling_distribution(params, weights):
    logits = torch.tensor([1.0, 4, 2, 3]).log()
    token_ids, logps = sample_tokens(logits.expand(1000, 4), torch.arange(1, 1001)[:, None] / 1000, params)
    frequencies = token_ids.bincount(minlength=4) / 1000
    assert frequencies.tolist() == pytest.approx(np.array(weights) / sum(weights), abs=2e-3)
    torch.testing.assert_close(logps, (logits / (params.temperature or 1)).log_softmax(-1)[token_ids])


def test_sampling_by_buckets_inverts_the_full_distribution():
    torch.manual_seed(0)
    logits = 3 * torch.randn(500, 1024)
    uniforms = 1 - torch.rand(500, 1)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), uniforms.double())[:, 0]
    actual, _ = sample_tokens(logits, uniforms, SamplingParams(1.0))
    assert (actual == expected).sum() >= 499


@pytest.mark.parametrize("settings", [{}, dict(lora_rank=2), dict(lora_rank=2, lora_targets="q_proj,v_proj,up_proj")])
def test_cached_inference_model_is_updated_in_place(train, monkeypatch, settings):
    expected = train("grpo", REWARD, lr=1e-2, **settings)
    addresses = []
    initialize_runner = model_runner.ModelRunner.__init__

    def record_addresses(runner, *args):
        initialize_runner(runner, *args)
        addresses.append([parameter.data_ptr() for parameter in runner.model.parameters()])

    monkeypatch.setattr(inference_model, "should_use_triton", lambda *_: True)
    monkeypatch.setattr(inference_model, "should_pack_weights", lambda *_: False)
    monkeypatch.setattr(model_runner.ModelRunner, "__init__", record_addresses)
    actual = train("grpo", REWARD, lr=1e-2, **settings)
    assert_same_run(actual, expected, 1e-5)
    assert len(addresses) > len(read_metrics(actual))
    assert all(rollout_addresses == addresses[0] for rollout_addresses in addresses)


@torch.no_grad()
def test_fused_adapters_sample_from_the_policy(tmp_path):
    """Only some of the projections that are fused have an adapter."""
    cfg, model = load_model(make_model(tmp_path, "Qwen2"), lora_rank=2, lora_targets=["v_proj", "gate_proj"])
    for parameter in model.get_trainable_parameters().values():
        parameter.normal_(0, 0.2)
    (completion,), _ = generate_completions(cfg, model, REQUESTS[:1], [])
    ids = np.append(REQUESTS[0].prompt, completion.token_ids)
    batch = Batch([Row(0, [Tokens(ids, np.arange(len(ids)) >= len(REQUESTS[0].prompt))])], model.device)
    np.testing.assert_allclose(completion.logps, token_logps(model, batch), atol=1e-4)


@pytest.mark.parametrize(
    "cpu_name, max_batch_size, expected", [("Intel Xeon", 1, False), ("Intel Xeon", 8, True), ("AMD EPYC", 1, True)]
)
def test_weights_are_packed_unless_mkl_is_faster(monkeypatch, cpu_name, max_batch_size, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name, "avx2": True})
    assert inference_model.should_pack_weights(torch.device("cpu"), torch.float32, max_batch_size) == expected


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Phi3"])
def test_model_converted_for_inference_holds_its_weights_once(tmp_path, family):
    cfg, model = load_model(make_model(tmp_path, family), max_new_tokens=20)
    requests = [Request(np.arange(5, 30), (i,)) for i in range(3)]
    expected = sample(cfg, model, requests, STOP_IDS)
    convert_for_inference(cfg, model.requires_grad_(False))
    assert not any(name.endswith("proj.weight") for name, _ in model.named_parameters())
    for _ in range(2):
        assert all(map(np.array_equal, sample(cfg, model, requests, STOP_IDS), expected))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_final_samples_are_those_of_the_exported_model(train, tmp_path, capsys, lora_rank):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"say {i}", "completion": "it is so"} for i in range(12)])
    output_directory = train("sft", data=data, lora_rank=lora_rank, lr=3e-2, show_samples=1, max_new_tokens=12)
    first, last = map(json.loads, (output_directory / "samples.jsonl").read_text().splitlines())
    assert first["answer"] != last["answer"]

    capsys.readouterr()
    settings = dict(prompt=last["prompt"], temperature=0.0, max_new_tokens=12, dtype="float32")
    generate.main([settings | {"model": output_directory / "final"}])
    assert capsys.readouterr().out == escape_control_characters(last["answer"].rstrip("\ufffd")) + "\n"
