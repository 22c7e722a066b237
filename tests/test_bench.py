"""The speed benchmarks charge both sides alike, and run. Nothing here depends on how fast anything is."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import gguf
import pytest
import torch
from helpers import ROOT, make_pairs, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from bench import compare
from bench.commands import make_parser
from bench.speed import comparison, episodes, random_models, rewards, trl_episodes
from bench.speed.gguf_export import write_gguf
from bench.speed.nanoalign_side import read_training_result
from bench.speed.timing import Timings, compute_throughput
from bench.speed.workload import Baseline, Workload


def test_throughput_excludes_the_warmup_and_includes_the_reference_pass():
    timings = Timings(step_seconds=[10, 2, 2], reference_seconds=[5, 1, 1], last_step_end=114)
    actual = compute_throughput(timings, warmup_steps=1, item_count=12)
    assert actual == {"rate": 2, "seconds": 6, "ready_at": 93, "warmup_seconds": 15}


def test_training_result_covers_only_the_timed_lines_of_the_metrics_file(tmp_path):
    lines = [
        {"step": 1, "time_per_1k": 5000, "peak_memory_gb": 1, "objective/ties": 0.0},
        {"step": 2, "time_per_1k": 1000, "peak_memory_gb": 2, "objective/ties": 1.0},
        {"step": 3, "time_per_1k": 3000, "peak_memory_gb": 3, "objective/ties": 0.5},
        {"step": 4, "time_per_1k": 4000, "peak_memory_gb": 4, "objective/ties": 0.0},
    ]
    path = write_jsonl(tmp_path / "metrics.jsonl", lines)
    os.utime(path, (100, 100))
    workload = Workload(task="grpo", dataset="", batch_size=2, warmup_steps=1, timed_steps=2)
    expected = {"rate": 0.5, "seconds": 8, "warmup_seconds": 10, "ready_at": 74, "peak_gb": 3, "tie_share": 0.75}
    assert read_training_result(workload, path, reference_seconds=[]) == expected


def test_comparison_writes_its_table_and_chart_and_reuses_results(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(comparison, "measure_machine_peaks", lambda: {"flops_per_s": 1e9, "bytes_per_s": 1e9})
    baseline = Baseline(trainer_config={"precompute_ref_log_probs": True})
    workload = Workload(task="dpo", dataset="", batch_size=2, warmup_steps=1, timed_steps=1, model=str(tiny))
    workloads = {"dpo": replace(workload, baseline=baseline)}
    parser = make_parser("", "test", requires_data=False)
    comparison.add_arguments(parser, workloads, repeats=1)

    def run_command(*flags):
        args = parser.parse_args([f"--out={tmp_path}", "--set", "profile_steps=3", *flags])
        comparison.run_comparison(args, workloads, lambda workload: make_pairs(4), lambda workload: [])
        return list(json.loads((tmp_path / "results.json").read_text())["runs"].values())

    [first_result] = run_command("--sides", "nanoalign")
    nanoalign, trl = run_command()
    assert nanoalign == first_result
    assert [round(result["rate"] * result["seconds"]) for result in (nanoalign, trl)] == [2, 2]
    assert f"**{nanoalign['rate'] / trl['rate']:.2f}x**" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert (tmp_path / "chart.png").stat().st_size

    [run_directory] = tmp_path.glob("jobs/dpo-nanoalign-*/run")
    assert json.loads((run_directory / "trace_step3_rank0.json").read_text())["traceEvents"]
    timed_line = json.loads((run_directory / "metrics.jsonl").read_text().splitlines()[1])
    reference_seconds = nanoalign["seconds"] - 2 * timed_line["time_per_1k"] / 1000
    assert reference_seconds > 1e-6


@pytest.mark.parametrize("dtype, expected_type", [(torch.float32, "F32"), (torch.bfloat16, "BF16")])
def test_gguf_export_has_the_models_weights_in_the_requested_dtype(tiny, tmp_path, dtype, expected_type):
    write_gguf(tmp_path / "model.gguf", str(tiny), dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    expected_weights = AutoModelForCausalLM.from_pretrained(tiny).model.state_dict()
    assert len(tensors) == len(expected_weights)
    stored = tensors["blk.1.attn_q.weight"]
    assert stored.tensor_type.name == expected_type
    actual = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    expected = expected_weights["layers.1.self_attn.q_proj.weight"].to(dtype).float()
    assert torch.equal(actual[8:16], expected[[8, 12, 9, 13, 10, 14, 11, 15]])


def test_gsm8k_reward_gives_both_sides_the_same_scores(tmp_path):
    messages = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "6 * 12\n#### 72"}]
    workload = compare.WORKLOADS["grpo-gsm8k"]
    write_jsonl(tmp_path / "sft_train.jsonl", [{"messages": messages}] * workload.row_count)
    rows = compare.load_rows(tmp_path, workload)[:2]
    prompts = [row["prompt"] for row in rows]
    texts = ["It is 72.", "It is 12."]
    conversations = [[{"role": "assistant", "content": text}] for text in texts]
    reward = getattr(rewards, workload.reward)
    assert reward(prompts, texts, rows) == [1, 0]
    assert reward(prompts=prompts, completions=conversations, answer=[row["answer"] for row in rows]) == [1, 0]


def test_stopping_weights_sample_eos_at_the_stated_rate(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": False}
    random_models.write_model_once(tmp_path / "model", shape, stops=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    inputs = tokenizer("w7 w8 w9", return_tensors="pt")
    assert inputs.input_ids.tolist() == [[7, 8, 9]]
    probabilities = model(**inputs).logits[0].softmax(-1)
    expected = [1 / random_models.MEAN_SAMPLED_TOKENS] * 3
    assert probabilities[:, tokenizer.eos_token_id].tolist() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("reuse_kv_cache", [True, False])
def test_trl_episodes_sample_from_the_unpadded_history(tiny, reuse_kv_cache):
    """Frequent EOS gives turns of uneven length. A wrong cache, mask or position samples outside the top 2."""
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    model = AutoModelForCausalLM.from_pretrained(tiny).eval()
    eos_id = tokenizer.eos_token_id
    eos_bias = torch.zeros(model.config.vocab_size)
    eos_bias[eos_id] = 2.5
    model.lm_head.bias = torch.nn.Parameter(eos_bias)
    config = GenerationConfig(do_sample=True, top_k=2, max_new_tokens=4, eos_token_id=eos_id, pad_token_id=eos_id)
    trainer = SimpleNamespace(model=model, processing_class=tokenizer, generation_config=config, num_generations=4)
    [row] = episodes.make_episode_rows(1, line_count=2)
    torch.manual_seed(0)
    rollout = trl_episodes.run_rollout(
        [row["prompt"]] * 4, trainer, run_episode=episodes.run_scripted_episode, reuse_kv_cache=reuse_kv_cache
    )

    assert len({sum(mask) for mask in rollout["env_mask"]}) > 1
    assert len(set(rollout["episode_score"])) == 4
    for index, completion_ids in enumerate(rollout["completion_ids"]):
        token_ids = rollout["prompt_ids"][index] + completion_ids
        logits = model(torch.tensor([token_ids])).logits[0, -len(completion_ids) - 1 : -1]
        is_in_top_2 = (logits.topk(2).indices == torch.tensor(completion_ids)[:, None]).any(dim=1)
        assert is_in_top_2[torch.tensor(rollout["env_mask"][index]).bool()].all()
        text = tokenizer.decode(token_ids)
        assert text.count("<|im_end|>\n<|im_start|>assistant\n") == episodes.TURN_COUNT
        assert "<|im_end|><|im_end|>" not in text


def test_slow_tool_sleeps_in_one_call_of_ten(monkeypatch):
    sleep_seconds = []
    monkeypatch.setattr(episodes.time, "sleep", sleep_seconds.append)
    for _ in range(40):
        episodes.call_slow_tool("reply")
    assert sleep_seconds == [1.0] * 4
