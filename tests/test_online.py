"""Rollouts, their metrics and logs, evaluation during training, and the online DPO loop."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import PROMPT, REWARD, ROOT, Config, load_model, read_metrics
from torch.distributed.run import get_args_parser

import episode
import rollout
import train_grpo
from data import load_chat
from errors import UserError
from inference.stop_strings import make_stop_condition
from packing import Row, Tokens


def make_prompt_row(ids, **columns):
    ids = np.array(ids, np.int32)
    return Row(0, [Tokens(ids, np.zeros(len(ids), bool))], {}, {"prompt": PROMPT, "row": columns})


def make_scored_group(scores):
    group = rollout.Group(0, [], has_eos=np.ones(len(scores), bool))
    group.set_scores(rollout.Scores(np.array(scores, float)), missing_eos_penalty=0.0)
    return group


def test_rollout_trains_the_sampled_ids_and_penalises_a_missing_eos(monkeypatch):
    completions = [
        SimpleNamespace(token_ids=np.array([7, 7], np.int32), logps=np.zeros(2), finish_reason="length"),
        SimpleNamespace(token_ids=np.array([7, 9], np.int32), logps=np.zeros(2), finish_reason="stop"),
    ]
    monkeypatch.setattr(episode, "generate_completions", lambda *_: (completions, 2))
    chat = SimpleNamespace(stop_ids=[2, 9], tokenizer=SimpleNamespace(decode=lambda ids: str(ids.tolist())))
    data = SimpleNamespace(take=lambda _: [make_prompt_row([2, 5], gold=0.5)])
    cfg = Config(reward=lambda prompts, completions, rows: [row["gold"] for row in rows], missing_eos_penalty=1.0)
    (group,) = rollout.Environment(cfg, chat, False).rollout(None, data, [0], 1, 2)
    assert group.scores.tolist() == [-0.5, 0.5]
    assert group.texts == ["[7, 7]", "[7]"]
    assert [ids[loss_mask].tolist() for ids, loss_mask in group.answers] == [[7, 7], [7, 9]]


def test_tied_and_unscored_samples_have_an_advantage_of_exactly_zero():
    cfg = train_grpo.Settings()
    for scores in ([0.1] * 6, [0.1] * 6 + [np.nan], [np.nan, 3.0], [np.nan] * 2):
        group = make_scored_group(scores)
        assert group.is_tied
        assert not train_grpo.compute_advantages(cfg, group).any()
    group = make_scored_group([1.0, np.nan, 0.0])
    assert group.scores.tolist() == [1.0, 0.5, 0.0]
    expected = 0.5 / (math.sqrt(0.5) + 1e-4)
    assert train_grpo.compute_advantages(cfg, group).tolist() == [pytest.approx(expected), 0, pytest.approx(-expected)]


def test_constant_reward_fails_the_run(train):
    with pytest.raises(UserError, match="all tie"):
        train("grpo", "def reward(prompts, completions, rows):\n    return [0.1] * len(rows)\n", num_samples=6)


def test_stop_strings_end_a_completion_at_the_token_that_completes_them(tiny):
    cfg, model = load_model(tiny, max_new_tokens=30)
    chat = load_chat(cfg)
    rows = [make_prompt_row([5, 6, 7])]
    (unstopped,) = rollout.sample_groups(cfg, model, chat, rows, 1, 12)
    stop = [" t", "e"]
    (stopped,) = rollout.sample_groups(cfg.replace(stop=stop), model, chat, rows, 1, 12)
    stopped_count = 0
    for index, sample in enumerate(unstopped.episodes):
        expected_ids = sample.completion.token_ids.tolist()
        for length in range(1, len(expected_ids) + 1):
            if any(string in chat.tokenizer.decode(expected_ids[:length], True) for string in stop):
                expected_ids = expected_ids[:length]
                stopped_count += 1
                assert stopped.has_eos[index]
                break
        actual = stopped.episodes[index]
        assert actual.completion.token_ids.tolist() == expected_ids
        assert len(stopped.values["sampler_logps"][index]) == len(expected_ids)
        assert sample.reply.startswith(actual.reply.rstrip("\ufffd"))
        assert not any(string in actual.reply[:-1] for string in stop)
    assert stopped_count > 6

    # A string that spans tokens, with characters that span tokens too.
    ids = chat.tokenizer.backend.encode("the cat </réponse> sat").ids
    is_stopped = make_stop_condition(["</réponse>"], chat.tokenizer)
    first_length = next(length for length in range(len(ids)) if is_stopped(ids[:length]))
    assert chat.tokenizer.decode(ids[:first_length]) == "the cat </réponse>"


def test_rollouts_file_holds_the_samples_behind_the_metrics(train):
    output_directory = train("grpo", REWARD, batch_size=2, max_steps=2, log_rollouts=2, missing_eos_penalty=0.5)
    records = [json.loads(line) for line in (output_directory / "rollouts.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [1] * 16 + [2] * 16
    for record in records:
        assert set(record) == {"step", "row", "messages", "completion", "rewards", "score", "finish_reason"}
        assert record["rewards"] == {"reward": len(record["completion"])}
        penalty = {"stop": 0, "length": 0.5}[record["finish_reason"]]
        assert record["score"] == len(record["completion"]) - penalty
    line = read_metrics(output_directory)[0]
    assert line["objective/scores"] == pytest.approx(np.mean([record["score"] for record in records[:16]]))
    assert line["rewards/reward/mean"] == np.mean([len(record["completion"]) for record in records[:16]])
    assert line["sampling/prefill_tokens"] > 0
    assert not {"judge/skipped", "kl", "clip_ratio", "objective/unscored"} & set(line)


def test_each_evaluation_has_fresh_samples_at_its_own_temperature(tiny):
    def has_space(prompts, completions, rows):
        sampled_texts.append(completions)
        return [" " in text for text in completions]

    sampled_texts = []
    cfg, model = load_model(tiny, reward=has_space, max_new_tokens=3, eval_samples=4)
    chat = load_chat(cfg)
    data = SimpleNamespace(take=lambda: [make_prompt_row([5, 6 + index]) for index in range(10)])

    def evaluate(step, **settings):
        return rollout.Environment(cfg.replace(**settings), chat, False).evaluate(model, data, None, {}, step)

    metrics = evaluate(0)
    scores = np.array([" " in text for text in sampled_texts[0]]).reshape(10, 4)
    assert metrics["objective/scores"] == metrics["rewards/has_space/mean"] == scores.mean()
    assert metrics["objective/pass@4"] == metrics["rewards/has_space/pass@4"] == scores.any(axis=1).mean()
    assert metrics["objective/scores"] < metrics["objective/pass@4"]
    evaluate(0)
    evaluate(1)
    assert sampled_texts[1] == sampled_texts[0]
    assert len(set(sampled_texts[2]) & set(sampled_texts[0])) < 5

    greedy_metrics = evaluate(0, eval_samples=1, eval_temperature=0.0)
    evaluate(1, eval_samples=1, temperature=0.0)
    assert sampled_texts[3] == sampled_texts[4]
    assert not any("pass@" in name for name in greedy_metrics)
    with pytest.raises(UserError, match="eval_samples=4 would repeat one greedy completion"):
        cfg.replace(eval_temperature=0.0).check()


def test_scripts_draw_new_evaluation_samples_at_each_step(train, pairs):
    for script in ("grpo", "online_dpo"):
        output_directory = train(script, REWARD, lr=0, max_steps=2, eval_every=1, eval_data=pairs, eval_samples=2)
        first, second = read_metrics(output_directory)
        name = "rewards/reward/mean"
        assert len({first[f"eval/start/{name}"], first[f"eval/{name}"], second[f"eval/{name}"]}) == 3
        assert second["eval/objective/pass@2"] > second["eval/objective/scores"]


def test_torchrun_passes_every_setting_to_the_script():
    flags = [f"--{name}=1" for name in {*Config.names(), *train_grpo.Settings.names()}]
    assert get_args_parser().parse_args(["train_grpo.py", *flags]).training_script_args == flags


@pytest.mark.parametrize(
    "config, lora_rank",
    [
        ("def reward(prompts, completions, rows):\n    return [text.count(' ') for text in completions]\n", 0),
        ("def judge(prompts, pairs, rows):\n    return [int(b.count(' ') > a.count(' ')) for a, b in pairs]\n", 4),
    ],
    ids=["reward", "judge"],
)
def test_online_dpo_raises_the_score(train, pairs, config, lora_rank):
    settings = {"episodes": 540, "batch_size": 9, "num_samples": 4, "lr": 1e-2, "eval_data": pairs, "eval_samples": 4}
    first, *_, last = read_metrics(train("online_dpo", config, lora_rank=lora_rank, **settings))
    assert (first["loss"], first["objective/kl"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert last["eval/objective/scores"] > first["eval/start/objective/scores"] + 0.25
    assert last["objective/kl"] > 0.5


def test_episodes_budget_is_met_exactly(train):
    lines = read_metrics(train("online_dpo", REWARD, episodes=14, batch_size=3, rollout_batches=2, rollout_epochs=2))
    assert [line["prompts"] for line in lines] == [3, 3, 3, 3, 3, 3, 3, 2, 3, 2]
    for name in ("time/generate", "sampling/prefill_tokens"):
        assert [line["step"] for line in lines if line[name]] == [1, 5, 7]


def test_generate_command_reads_a_file_a_prompt_or_the_terminal(tiny, tmp_path):
    def run_generate(*args, stdin=""):
        flags = [f"--model={tiny}", f"--cache_dir={tmp_path}", "--temperature=0", "--max_new_tokens=6"]
        command = [sys.executable, "generate.py", *flags, *args]
        return subprocess.run(command, cwd=ROOT, input=stdin, capture_output=True, text=True, check=True).stdout

    (tmp_path / "prompts.txt").write_text("why is it\n\nthe cat\n")
    lines = [json.loads(line) for line in run_generate(f"--data={tmp_path}/prompts.txt").splitlines()]
    assert [line["prompt"][0]["content"] for line in lines] == ["why is it", "the cat"]
    completion = run_generate("--prompt=why is it")
    assert completion.strip()
    assert run_generate(stdin="why is it\nso\n").startswith(f"> {completion}> ")
