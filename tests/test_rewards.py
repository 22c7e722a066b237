"""Reward functions in both calling conventions, and reward models, against TRL and transformers."""

import asyncio
import json
import math
from functools import partial

import datasets
import numpy as np
import pytest
import transformers
import trl
from helpers import (
    PROMPT,
    SCRIPTS,
    TRL_ARGUMENTS,
    Config,
    make_model,
    make_tokenizer,
    read_metrics,
    to_trl_rollout,
    write_jsonl,
)
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

import train_grpo
from errors import UserError
from reward import Rewards, Sample
from reward_model import load_reward_model
from rollout import Environment


def score_texts(reward, texts, row=None):
    """Each reward by name, and their weighted sum."""
    record = {"prompt": PROMPT, "row": row or {}, "is_conversational": True}
    rewards = Rewards(Config(reward=reward), is_raw=False)
    by_name = rewards.score_samples([Sample(record, text, [1]) for text in texts])
    return by_name, rewards.compute_weighted_sum(by_name).tolist()


def count_characters(prompts, completions, rows):
    return [len(text) for text in completions]


def test_rewards_are_summed_by_weight_and_keep_distinct_names():
    reward = {partial(count_characters): 2.0, lambda *_: [1, 0]: -1.0, lambda *_: [0, None]: 1.0}
    by_name, totals = score_texts(reward, ["a", "bc"])
    assert totals == [1, 4]
    assert list(by_name) == ["count_characters", "<lambda>", "<lambda>_2"]
    assert score_texts([count_characters, count_characters], ["a", "bc"])[1] == [2, 4]


@pytest.mark.parametrize("result", [[1.0], [1.0, math.nan], 3.0, None, {0: 1.0, 1: 1.0}, "10", [[1, 2], [3, 4]]])
def test_invalid_result_names_its_reward(result):
    def broken(*_):
        return result

    with pytest.raises(UserError, match="reward broken"):
        score_texts(broken, ["a", "b"])


def test_each_sample_gets_its_own_copy_of_the_prompt_and_the_row():
    def append_reply(prompts, completions, rows):
        for prompt, text, row in zip(prompts, completions, rows, strict=True):
            prompt.append({"role": "assistant", "content": text})
            row["tests"].pop()
        return [10 * len(prompt) + len(row["tests"]) for prompt, row in zip(prompts, rows, strict=True)]

    by_name, _ = score_texts([append_reply, append_reply], ["a"] * 8, {"tests": [1, 2]})
    assert [values.tolist() for values in by_name.values()] == [[21] * 8] * 2


def test_async_reward_keeps_one_event_loop_and_works_inside_a_running_one():
    loops = []

    async def reward(completions, **kwargs):
        loops.append(asyncio.get_running_loop())
        return [1.0]

    async def score_as_in_a_notebook():
        return score_texts(reward, ["a"])[1]

    assert score_texts(reward, ["a"])[1] == asyncio.run(score_as_in_a_notebook()) == [1.0]
    assert loops[0] is loops[1]


def test_async_reward_that_exits_is_an_error():
    async def run_program(completions, **kwargs):
        raise SystemExit(0)

    with pytest.raises(UserError, match=r"reward run_program raised SystemExit\(0\)"):
        score_texts(run_program, ["a"])


EXITING_REWARD = """import os
_calls = []
def reward(prompts, completions, rows):
    _calls.append(1)
    if len(_calls) == 2 and os.environ.get("RANK", "1") == "1":
        raise SystemExit(0)
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize("world_size", [1, 2])
def test_reward_that_exits_fails_the_run_after_a_checkpoint(train, tmp_path, world_size):
    settings = {"config": EXITING_REWARD, "out_dir": tmp_path / "run"}
    if world_size == 1:
        with pytest.raises(UserError, match="reward reward raised SystemExit"):
            train("online_dpo", **settings)
    else:
        with pytest.raises(AssertionError, match="reward reward raised SystemExit"):  # the ranks' output
            train.on_ranks(2, [("online_dpo", settings)])
    assert (tmp_path / "run/checkpoints/step_000001").exists()


@pytest.mark.parametrize(
    "parameters, expected",
    [
        ("completions, rows", r"has the parameters \(completions, rows\)"),
        ("completions, prompts, rows", "has the parameters"),
        ("prompts, completions, completion_ids", "has the parameters"),
        ("prompts, completions, rows, answer, **kwargs", "has the parameters"),
        ("completions, solution, **kwargs", "no column solution. Its columns are answer, prompt"),
        ("prompts, completions, answer", "would get whole rows as its parameter answer"),
    ],
)
def test_mismatched_signature_is_refused_before_the_model_loads(train, tmp_path, monkeypatch, parameters, expected):
    monkeypatch.setattr("shard.build_model", None)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "why", "answer": "so"}])
    with pytest.raises(UserError, match=expected):
        train("grpo", f"def reward({parameters}):\n    return []\n", data=data)


def get_text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def score_length(prompts, completions, task, scale, **kwargs):
    """Depends on the type of every argument. Returns None for the rows of the other task."""
    scores = []
    for prompt, completion, task_name, factor in zip(prompts, completions, task, scale, strict=True):
        score = factor * len(get_text(completion)) + len(prompt) + len(completion)
        scores.append(score if task_name == "length" else None)
    return scores


async def score_first_token(completion_ids, **kwargs):
    """Returns None for the other task, and for a third of the samples of its own."""
    await asyncio.sleep(0)
    pairs = zip(completion_ids, kwargs["task"], strict=True)
    return [ids[0] / 100 if task == "token" and ids[0] % 3 else None for ids, task in pairs]


@pytest.mark.parametrize("is_conversational", [True, False])
def test_trl_rewards_give_the_scores_and_gradient_of_grpo_trainer(train, tmp_path, monkeypatch, is_conversational):
    reward_weights = {score_length: 1.0, score_first_token: 0.5}
    rows = []
    for index, task in enumerate(["length", "token", "token", "none"]):
        text = f"why is it {index}"
        prompt = [{"role": "user", "content": text}] if is_conversational else text
        rows.append({"prompt": prompt, "task": task, "scale": index + 2})
    if is_conversational:  # those that TRL ships. They score every sample.
        reward_weights[think_format_reward] = 1.0
        reward_weights[get_repetition_penalty_reward(ngram_size=1)] = 2.0
        reward_weights[get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=8)] = 0.3

    groups = []
    rollout = Environment.rollout

    def record_rollout(*args):
        groups.extend(rollout(*args))
        return groups

    monkeypatch.setattr(Environment, "rollout", record_rollout)
    # TRL removes every special token from the text, and nanoalign only those of the template.
    model = make_model(tmp_path / "model", tokenizer=make_tokenizer(("<|im_start|>", "<|im_end|>")))
    output_directory, args = train.args(model=model, data=write_jsonl(tmp_path / "rows.jsonl", rows), num_samples=6)
    train_grpo.main([*args, {"reward": reward_weights, "shuffle": False}])
    (actual,) = read_metrics(output_directory)

    def replay_rollout(prompts, trainer):
        return to_trl_rollout(groups)

    config = trl.GRPOConfig(
        tmp_path / "trl",
        **TRL_ARGUMENTS,
        max_steps=1,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        num_generations=6,
        per_device_train_batch_size=24,
        reward_weights=list(reward_weights.values()),
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(str(model), list(reward_weights), config, dataset, rollout_func=replay_rollout)
    trainer.train()
    expected = trainer.state.log_history[0]
    expected["objective/scores"] = expected["reward"]
    reward_names = [name for name in expected if name.startswith("rewards/") and name.endswith("/mean")]
    assert len(reward_names) == len(reward_weights)
    for name in [*reward_names, "objective/scores", "loss", "grad_norm"]:
        assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
    if is_conversational:
        assert "objective/unscored" not in actual
    else:
        assert 6 < actual["objective/unscored"] < 18


TWO_TASKS = """
def _math(completions, answer, **kwargs):
    return [None if value is None else 1.0 for value in answer]
def _code(completions, tests, **kwargs):
    return [None if value is None else 1.0 for value in tests]
def _never(completions, **kwargs):
    return [None] * len(completions)
def _length(prompts, completions, rows):
    return [len(text) * row["length_weight"] for text, row in zip(completions, rows)]
def map_row(row):
    return row | {"length_weight": float(row["prompt"] == "vary")}
reward = {_math: 1.0, _code: 0.5, _never: 1.0, _length: 1.0}
"""


def test_rewards_of_other_tasks_are_skipped_and_constant_ones_are_named(train, tmp_path, capsys):
    rows = [{"prompt": "sum", "answer": 3}, {"prompt": "sort", "tests": ["a"]}, {"prompt": "vary"}]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    output_directory, args = train.args(TWO_TASKS, data=data, batch_size=2, shuffle=False)
    SCRIPTS["grpo"].main(args)
    first, second = read_metrics(output_directory)
    assert first["objective/scores"] == 0.75
    assert (first["rewards/_math/mean"], first["rewards/_code/mean"], first["grad_norm"]) == (1, 1, 0)
    assert "rewards/_math/mean" not in second
    assert second["rewards/_length/mean"] > 0
    output = capsys.readouterr().out
    assert "reward _math never varied" in output
    assert "reward _never has no logged score" in output
    assert "reward _length" not in output
    record = json.loads((output_directory / "rollouts.jsonl").read_text().splitlines()[0])
    assert record["rewards"] == {"_math": 1, "_code": None, "_never": None, "_length": 0}


@pytest.mark.parametrize("template", [None, "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"])
def test_classifier_with_its_own_tokenizer_and_eos_as_padding_equals_transformers(tmp_path, template):
    tokenizer = make_tokenizer(("<s>", "</s>"), chat_template=template)
    config = transformers.GPT2Config(
        vocab_size=350, n_embd=16, n_layer=1, n_head=2, id2label={0: "bad", 1: "good"}, initializer_range=0.3
    )
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    cfg = Config(dtype="float32")
    with pytest.raises(UserError, match="bad, good"):
        load_reward_model(cfg, str(tmp_path), is_raw=False)

    completions = ["no", "the cat sat on a mat"]
    expected = []
    for completion in completions:
        text = f"<s>user: why</s><s>assistant: {completion}</s>" if template else f"why\n\n{completion}"
        expected.append(model(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, 1].item())
    reward = load_reward_model(cfg, f"{tmp_path}:good", is_raw=False)
    np.testing.assert_allclose(reward([PROMPT] * 2, completions, [{}] * 2), expected, atol=1e-5)
    prefilled_prompt = [*PROMPT, {"role": "assistant", "content": "the cat"}]
    np.testing.assert_allclose(reward([prefilled_prompt], [" sat on a mat"], [{}]), expected[1:], atol=1e-5)
