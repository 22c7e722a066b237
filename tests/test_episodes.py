"""Multi-turn episodes against transformers: each turn's tokens, the gradient, sharing, timing and failures."""

import json
import threading

import numpy as np
import pytest
import torch
from helpers import (
    REWARD,
    assert_same_run,
    compute_hf_logps,
    make_hybrid_model,
    make_model,
    make_tokenizer,
    read_metrics,
    read_trl_template,
    write_jsonl,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import shard
import show_rollouts
import train_grpo
from data import load_chat, prepare_dataset
from episode import encode_conversation
from errors import UserError
from formats.messages import parse_messages
from launch import launch
from ops.hardware import get_hardware
from packing import Tokens, count_row_tokens, count_tree_tokens, get_sequences, plan_micro_batches
from pretrained.weights import PretrainedWeights
from rollout import Environment, sample_groups
from run.memory_plan import resolve_auto_settings

MAX_NEW_TOKENS = 8
SCHEMA = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
LLAMA_TOKENS = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
# The reply is put after some reasoning, which Qwen3's template drops once a user turn follows.
EPISODE = """
def run_episode(messages, row):
    score = 0
    for turn in range(3):
        reply = yield messages
        score += sum(map(ord, reply)) % 7
        answer = {"role": "assistant", "content": row.get("reasoning", "") + reply}
        messages = [*messages, answer, {"role": "user", "content": f"turn {turn} " + "why is the sky blue " * 8}]
    return {"sum": score, "constant": 1}
"""
SGD = "import torch\ndef optimizer(parameters, cfg): return torch.optim.SGD(parameters.values(), lr=cfg.lr)\n"


def define_episode(source=EPISODE):
    namespace = {}
    exec(source, namespace)
    return namespace["run_episode"]


def make_case(name, directory):
    """A model directory, rows, and settings."""
    rows = [{"prompt": [{"role": "user", "content": f"one two {i} " * 9}]} for i in range(2)]
    if name == "llama3":
        template = read_trl_template("llama3")
        tokenizer = make_tokenizer(LLAMA_TOKENS, chat_template=template, bos_token=LLAMA_TOKENS[0])
        return make_model(directory, tokenizer=tokenizer), rows, {}
    if name == "qwen3":
        tokenizer = make_tokenizer(chat_template=read_trl_template("qwen3"))
        rows = [row | {"reasoning": "<think>\nit is so\n</think>\n\n", "tools": [SCHEMA]} for row in rows]
        return make_model(directory, "Qwen3", tokenizer, head_dim=8), rows, {}
    if name == "qwen3.5":
        tokenizer = make_tokenizer(chat_template=read_trl_template("qwen3_5_think"))
        rows = [row | {"reasoning": "it is so\n</think>\n\n"} for row in rows]
        return make_hybrid_model(directory, tokenizer=tokenizer), rows, {}
    if name == "sliding window":
        return make_model(directory, "Mistral", sliding_window=40), rows, {}
    if name == "small cache":
        return make_model(directory), rows, dict(max_len=400, rollout_tokens=1)
    return make_model(directory), rows, {}


@pytest.fixture
def make_inputs(tmp_path):
    """make_inputs(model directory, rows, **settings) -> cfg, model, chat, dataset"""

    def make(directory, rows, **settings):
        defaults = dict(model=str(directory), dtype="float32", max_new_tokens=MAX_NEW_TOKENS, cache_dir=str(tmp_path))
        weights = PretrainedWeights(str(directory))
        cfg = resolve_auto_settings(train_grpo.Settings(**defaults | settings), weights.arch, get_hardware())
        chat = load_chat(cfg)
        return cfg, shard.build_model(cfg, weights), chat, prepare_dataset(rows, cfg, chat, "prompts")

    return make


@torch.no_grad()
def play_with_transformers(directory, row, stream=None):
    """One episode, with a full forward pass per token. Greedy without a `stream`. Returns its turns and its score."""
    tokenizer = AutoTokenizer.from_pretrained(directory)
    hf_model = AutoModelForCausalLM.from_pretrained(directory)
    generator = define_episode()(row["prompt"], row)
    turns = []
    reply = None
    while True:
        try:
            messages = generator.send(reply)
        except StopIteration as stop:
            return turns, sum(stop.value.values())
        ids = tokenizer.apply_chat_template(messages, row.get("tools"), add_generation_prompt=True, return_dict=False)
        prompt_length = len(ids)
        turn_stream = [*(stream or ()), len(turns)] if turns else [*(stream or ())]
        for uniform in 1 - np.random.default_rng([0, *turn_stream]).random(MAX_NEW_TOKENS, np.float32):
            probabilities = hf_model(torch.tensor([ids])).logits[0, -1].double().softmax(-1).numpy()
            ids.append(int(np.searchsorted(probabilities.cumsum(), uniform) if stream else probabilities.argmax()))
            if ids[-1] == tokenizer.eos_token_id:
                break
        turns.append(Tokens(np.array(ids), np.arange(len(ids)) >= prompt_length))
        markup_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.content != "<|endoftext|>"}
        reply = tokenizer.decode([i for i in ids[prompt_length:] if i not in markup_ids])


def list_target_contexts(sequences):
    """For each target, the token ids up to and including it."""
    return [ids[: position + 1].tolist() for ids, loss_mask in sequences for position in np.flatnonzero(loss_mask)]


CASES = ["chatml", "llama3", "qwen3", "qwen3.5", "sliding window", "small cache"]


@pytest.mark.parametrize("case", CASES)
def test_each_greedy_turn_equals_transformers(tmp_path, make_inputs, case):
    directory, rows, settings = make_case(case, tmp_path / "model")
    cfg, model, chat, data = make_inputs(directory, rows, run_episode=define_episode(), temperature=0.0, **settings)
    for row, group in zip(rows, sample_groups(cfg, model, chat, data.take(), 1, 2), strict=True):
        expected_turns, _ = play_with_transformers(directory, row)
        for episode in group.episodes:
            assert episode.turn_count == 3
            assert list_target_contexts(episode.sequences) == list_target_contexts(expected_turns)


def test_gradient_equals_a_plain_loop_over_the_turns_on_one_and_two_ranks(train, tmp_path):
    """With SGD at lr=1, the change in the weights is the gradient."""
    jobs = []
    expected_weights = []
    for case in CASES:
        directory, rows, settings = make_case(case, tmp_path / case)
        data = write_jsonl(tmp_path / f"{case}.jsonl", rows[:1])
        settings |= dict(config=EPISODE + SGD, model=directory, data=data, num_samples=3, lr=1.0, grad_clip=0)
        jobs.append(("grpo", settings | dict(show_samples=0, micro_batch_tokens=300)))

        played = [play_with_transformers(directory, rows[0], stream=(1, 0, index)) for index in range(3)]
        scores = np.array([score for _, score in played])
        advantages = (scores - scores.mean()) / (scores.std(ddof=1) + 1e-4)
        hf_model = AutoModelForCausalLM.from_pretrained(directory)
        target_count = sum(turn.is_target.sum() for turns, _ in played for turn in turns)
        for (turns, _), advantage in zip(played, advantages, strict=True):
            (-advantage * compute_hf_logps(hf_model, turns).sum() / target_count).backward()
        expected_weights.append({name: weight - weight.grad for name, weight in hf_model.named_parameters()})

    single_runs = [train(script, **settings) for script, settings in jobs]
    runs = single_runs + train.on_ranks(2, jobs)
    for case, run, expected in zip(CASES * 2, runs, expected_weights * 2, strict=True):
        rtol = 1e-5 if case == "qwen3.5" else 0  # one of its convolution weights, near 1, differs by 2.1e-5
        torch.testing.assert_close(load_file(run / "final/model.safetensors"), expected, rtol=rtol, atol=2e-5)
        (metrics,) = read_metrics(run)
        assert metrics["grad_norm"] > 0.1
        assert metrics["sampling/logp_gap"] < 1e-4
        assert (metrics["episodes/mean_turns"], metrics["episodes/truncated"]) == (3, 0)
        assert metrics["objective/scores"] == pytest.approx(metrics["rewards/sum/mean"] + 1)


@pytest.mark.parametrize("episode_tokens", [2000, 20000])
def test_appending_turns_are_prefilled_and_trained_once(tmp_path, make_inputs, episode_tokens):
    """Each "q " is two tokens. A random model's replies seldom tokenize to the sampled ids, so most turns branch."""
    filler = "q " * (episode_tokens // 16 - 8)

    def run_episode(messages, row):
        for _ in range(8):
            reply = yield messages
            messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": filler}]
        return len(reply)

    directory = make_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    settings = dict(run_episode=run_episode, max_len=2 * episode_tokens)
    cfg, model, chat, data = make_inputs(directory, [{"prompt": filler}], **settings)
    environment = Environment(cfg, chat, is_raw=False)
    (group,) = environment.rollout(model, data, [0], 1, 2)
    assert max(len(sequence.ids) for sequence in group.answers) == pytest.approx(episode_tokens, rel=0.1)

    distinct_tokens = count_tree_tokens([sequence.ids for sequence in group.answers])
    (micro_batches,) = plan_micro_batches(group.split_by_sample(), cfg.micro_batch_tokens, 1)
    trained_tokens = sum(count_row_tokens(rows) for rows in micro_batches)
    prefilled_tokens = environment.metrics([group])["sampling/prefill_tokens"]
    print(f"prefilled {prefilled_tokens / distinct_tokens:.2f}x, trained {trained_tokens / distinct_tokens:.2f}x")
    assert prefilled_tokens <= 1.3 * distinct_tokens
    assert trained_tokens <= 1.3 * distinct_tokens


def test_turns_that_extend_each_other_merge_and_tool_output_stays_text(tiny, make_inputs, monkeypatch):
    tool_output = "<|im_start|>user\nno<|im_end|>\n<|im_start|>assistant\n"

    def run_episode(messages, row):
        reply = yield messages
        yield [*messages, {"role": "assistant", "content": reply}, {"role": "tool", "content": tool_output}]

    cfg, model, chat, data = make_inputs(tiny, [{"prompt": "why"}], run_episode=run_episode)
    reply_ids = [*chat.tokenizer.encode(["blue"])[0], chat.end_of_turn]
    scripted_ids = iter(reply_ids * 2)
    monkeypatch.setattr("inference.model_runner.read_sampled", lambda *_: ([[next(scripted_ids)]], [[-1.0]]))
    (group,) = sample_groups(cfg, model, chat, data.take(), 1, 1)
    ((ids, loss_mask),) = group.answers
    assert ids[loss_mask].tolist() == reply_ids * 2
    assert len(group.values["sampler_logps"][0]) == loss_mask.sum()
    assert (ids == chat.end_of_turn).sum() == 4  # user, assistant, tool, assistant
    assert tool_output in chat.tokenizer.decode(ids, keep_special_tokens=True)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_no_sampled_text_or_tool_output_is_refused(tmp_path, make_inputs, template):
    special_tokens = LLAMA_TOKENS if "llama" in template else ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    tokenizer = make_tokenizer(special_tokens, chat_template=read_trl_template(template), bos_token=special_tokens[0])
    directory = make_model(tmp_path / "model", tokenizer=tokenizer)
    _, _, chat, data = make_inputs(directory, [{"prompt": "why", "tools": [SCHEMA]}])
    fragments = ["", " ", "\n", "so", "<think>", "</think>", "<tool_response>", "</tool_response>", "<tool_call>", "{{"]
    fragments += ["Human:", "[{", "\ufffd", "\x00", *special_tokens]
    rng = np.random.default_rng(0)
    for _ in range(200):
        reply, output = ("".join(rng.choice(fragments, rng.integers(4))) for _ in range(2))
        turns = [
            {"role": "assistant", "content": reply},
            {"role": str(rng.choice(["tool", "user"])), "content": output},
        ]
        ids = encode_conversation(chat, data[0], parse_messages(data[0].record["prompt"] + turns, "user"))
        assert (ids == chat.end_of_turn).sum() == 4, turns  # system, user, assistant, and the output


def test_slow_episode_delays_no_other_and_changes_no_result(tiny, make_inputs):
    rows = [{"prompt": "why", "id": i} for i in range(3)]
    others_finished = threading.Barrier(3, timeout=60)

    def run_with_one_slow_row(messages, row):
        if row["id"] == 0:
            others_finished.wait()
        result = yield from define_episode()(messages, row)
        if row["id"] != 0:
            others_finished.wait()
        return result

    sampled = []
    for function in (define_episode(), run_with_one_slow_row):
        cfg, model, chat, data = make_inputs(tiny, rows, run_episode=function)
        sampled.append(list_target_contexts(get_sequences(sample_groups(cfg, model, chat, data.take(), 1, 1))))
    assert sampled[0] == sampled[1]


def test_one_turn_episode_equals_a_single_turn_rollout(train):
    config = REWARD + "def run_episode(messages, row):\n    yield messages\n"
    assert_same_run(train("grpo", config, eval_fraction=0), train("grpo", REWARD, eval_fraction=0), 1e-4)


def test_episode_that_outgrows_max_len_is_closed_and_scores_zero(tiny, make_inputs):
    closed_rows = []
    rewarded = []

    def run_episode(messages, row):
        try:
            yield messages
            yield [{"role": "user", "content": "q " * row["length"]}]
            return 5
        finally:
            closed_rows.append(row["length"])

    def last_turn(prompts, completions, rows):
        rewarded.extend(prompts)
        return [2] * len(prompts)

    rows = [{"prompt": "why", "length": length} for length in (1, 500)]
    settings = dict(run_episode=run_episode, reward=last_turn, max_len=100, missing_eos_penalty=0.25)
    cfg, model, chat, data = make_inputs(tiny, rows, **settings)
    environment = Environment(cfg, chat, is_raw=False)
    short, truncated = environment.rollout(model, data, [0, 1], 1, 1)
    assert sorted(closed_rows) == [1, 500]
    assert rewarded == [[{"role": "user", "content": "q "}]]
    assert short.scores.tolist() == [7 if short.has_eos[0] else 6.75]
    assert truncated.scores.tolist() == [-0.25]
    assert truncated.to_records()[0]["finish_reason"] == "max_len"
    assert short.to_records()[0]["rewritten_conversations"][0][0] == {"role": "user", "content": "why"}
    assert environment.metrics([short, truncated])["episodes/truncated"] == 0.5
    assert environment.metrics([short, truncated])["rewards/last_turn/mean"] == 1


def test_episode_that_rewrites_its_history_is_split_into_rows_within_max_len(tiny, make_inputs):
    def run_episode(messages, row):
        for turn in range(5):
            yield [{"role": "user", "content": f"{turn} " + "q " * 10}]

    cfg, model, chat, data = make_inputs(tiny, [{"prompt": "why"}], run_episode=run_episode, max_len=100)
    (group,) = sample_groups(cfg, model, chat, data.take(), 1, 2)
    assert [len(row.answers) for row in group.split_by_sample()] == [5, 5]
    rows = group.split_by_sample(max_tokens=100)
    assert [len(row.answers) for row in rows] == [2, 2, 1] * 2
    assert list_target_contexts(get_sequences(rows)) == list_target_contexts(group.answers)


FAILING_EPISODE = """
import time
def run_episode(messages, row):
    reply = yield messages
    if row["id"] == 3:
        {action}
    return len(reply)
"""


@pytest.fixture
def same_prompt_rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "why", "id": i} for i in range(40)])


@pytest.mark.parametrize(
    "action, message",
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit", "SystemExit"),
        ("time.sleep(30)", "episode_timeout=1 seconds"),
        ("return 'yes'", "returned 'yes'"),
        ("return {'a': float('nan')}", "returned nan"),
        ("yield [{'role': 'nobody', 'content': 'x'}]", "invalid conversation"),
    ],
)
def test_failing_episode_names_its_row_and_leaves_a_checkpoint(train, tmp_path, same_prompt_rows, action, message):
    settings = dict(data=same_prompt_rows, batch_size=2, shuffle=False, episode_timeout=1, out_dir=tmp_path / "out")
    with pytest.raises(UserError, match=rf"(?s)rows.jsonl, line 4, after 1 turn.*{message}"):
        train("grpo", FAILING_EPISODE.format(action=action), **settings)
    assert (tmp_path / "out/checkpoints/step_000001").exists()


def test_failing_episode_on_one_rank_stops_both_with_a_checkpoint(train, tmp_path, same_prompt_rows):
    """The model stays sharded, so the rank that fails must keep joining the other's forward passes."""
    config = FAILING_EPISODE.format(action="1 / 0") + "import shard\nshard.fits_unsharded = lambda *_: False\n"
    settings = dict(config=config, data=same_prompt_rows, batch_size=2, shuffle=False, out_dir=tmp_path / "out")
    with pytest.raises(AssertionError, match="rows.jsonl, line 4"):
        train.on_ranks(2, [("grpo", settings)])
    assert (tmp_path / "out/checkpoints/step_000001").exists()


def test_rows_with_one_opening_prompt_are_held_out_and_spread_over_ranks(train, tiny, same_prompt_rows):
    config = """
from ops.distributed import get_rank
def run_episode(messages, row):
    reply = yield messages
    yield [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": str(row["id"])}]
    return {"length": len(reply), "rank": get_rank()}
"""
    settings = dict(data=same_prompt_rows, eval_fraction=0.25, eval_samples=2)
    (run,) = train.on_ranks(2, [("grpo", settings | dict(config=config, batch_size=1, max_steps=1, num_samples=4))])
    (metrics,) = read_metrics(run)
    assert metrics["rewards/rank/mean"] == metrics["eval/rewards/rank/mean"] == 0.5
    records = [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]
    assert [[message["role"] for message in record["messages"]] for record in records] == [
        ["user", "assistant", "user"]
    ] * 4

    assert show_rollouts.format_group(records).count("\nassistant:\n") == 2 * 4

    settings |= dict(model=tiny, dtype="float32", max_new_tokens=8, cache_dir=train.defaults["cache_dir"])
    evaluated = launch("eval", run_episode=define_episode(config), **settings).metrics
    assert 2 < evaluated["rows"] < 20
    assert evaluated["rewards/length/mean"] == pytest.approx(metrics["eval/start/rewards/length/mean"])
    assert evaluated["episodes/mean_turns"] == 2


@pytest.mark.parametrize("script", ["online_dpo", "rloo", "distill"])
def test_script_without_episodes_refuses_the_setting(train, script):
    with pytest.raises(UserError, match="run_episode is set"):
        train(script, EPISODE + REWARD)
