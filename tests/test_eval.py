"""eval.py, the summary at the end of a run, and calling scripts from Python."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, make_model, make_pairs, read_metrics, run_torchrun
from safetensors.torch import load_file, save_file

from errors import UserError
from eval import Measurement, compute_interval, measure_scores
from launch import launch

DRAW_FUNCTION = "run.curves.draw_panels"


@pytest.fixture
def run_eval(train):
    """`run_eval(model, **settings)` returns eval.py's metrics on the `train` fixture's data."""
    defaults = {name: train.defaults[name] for name in ("data", "cache_dir", "dtype")}
    return lambda model, **settings: launch("eval", model=model, **defaults | settings).metrics


def get_metrics_with_prefix(line, prefix):
    return {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}


def score_length(prompts, completions, rows):
    return [len(text) for text in completions]


@pytest.mark.parametrize("script", ["sft", "dpo", "reward"])
def test_eval_equals_the_evaluation_in_training(train, run_eval, tiny, script):
    output_directory = train(script, eval_fraction=0.4)
    settings = {"ref_model": tiny} if script == "dpo" else {}
    actual = run_eval(output_directory / "final", eval_fraction=0.4, **settings)
    expected = get_metrics_with_prefix(read_metrics(output_directory)[-1], "eval/")
    expected = {name: value for name, value in expected.items() if not name.startswith("start/")}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert 1 < actual["rows"] < 9
    for name, (low, high) in actual["intervals"].items():
        assert low <= actual[name] <= high


def test_eval_samples_equal_those_of_training_and_the_seed_keeps_the_split(train, run_eval, tiny):
    def reward(prompts, completions, rows):
        calls.append((json.dumps(prompts), completions))
        return score_length(prompts, completions, rows)

    calls = []
    settings = {"eval_fraction": 0.4, "eval_samples": 3, "eval_temperature": 0.7}
    config = "def reward(prompts, completions, rows):\n    return [len(text) for text in completions]\n"
    first_line = read_metrics(train("grpo", config, max_steps=1, **settings))[0]
    expected = get_metrics_with_prefix(first_line, "eval/start/")
    actual = run_eval(tiny, reward=reward, max_new_tokens=8, **settings)
    for name in ("objective/scores", "objective/pass@3", "rewards/reward/mean", "rewards/reward/pass@3"):
        assert actual[name] == pytest.approx(expected[name]), name

    run_eval(tiny, reward=reward, max_new_tokens=8, seed=1, **settings)
    (prompts, completions), (reseeded_prompts, reseeded_completions) = calls
    assert reseeded_prompts == prompts
    assert reseeded_completions != completions


def test_eval_command_on_two_ranks_equals_one(run_eval, tiny, pairs, tmp_path):
    model = make_model(tmp_path / "model", seed=1)
    flags = [f"--model={model}", f"--ref_model={tiny}", f"--data={pairs}", f"--cache_dir={tmp_path}", "--dtype=float32"]
    actual = json.loads(run_torchrun(2, "eval.py", *flags).stdout.splitlines()[-1])
    assert actual["rewards/margins"] == pytest.approx(run_eval(model, ref_model=tiny)["rewards/margins"], abs=1e-4)


@pytest.mark.parametrize("eval_samples", [1, 2])
def test_win_rate_is_the_same_from_a_reward_and_a_judge(run_eval, tiny, tmp_path, capsys, eval_samples):
    def reward(prompts, completions, rows):
        scores_by_call.append(score_length(prompts, completions, rows))
        return scores_by_call[-1]

    def prefer_longer(prompts, pairs, rows):
        return [0 if len(first) >= len(second) else 1 for first, second in pairs]

    scores_by_call = []
    model = make_model(tmp_path / "model", seed=1)
    settings = {"ref_model": tiny, "max_new_tokens": 8, "eval_samples": eval_samples}
    metrics = run_eval(model, reward=reward, **settings)
    baseline_scores, scores = np.array(scores_by_call)
    assert metrics["win_rate"] == pytest.approx(
        np.mean(scores > baseline_scores) + np.mean(scores == baseline_scores) / 2
    )
    assert (metrics["objective/scores"], metrics["ref_model/scores"]) == (scores.mean(), baseline_scores.mean())
    assert re.search(r"ref_model \(score .*\| model \(score", capsys.readouterr().out)
    assert run_eval(model, judge=prefer_longer, **settings)["win_rate"] == metrics["win_rate"]
    assert run_eval(tiny, reward=reward, **settings)["win_rate"] == 0.5
    with pytest.raises(UserError, match="no verdict on most"):
        run_eval(model, judge=lambda prompts, pairs, rows: [None] * len(pairs), **settings)


def test_interval_of_a_binary_reward_is_wilsons():
    assert compute_interval(measure_scores(np.ones(10)), np.arange(10))[1] == pytest.approx([0.7225, 1], abs=1e-4)
    assert compute_interval(measure_scores(np.zeros(24)), np.arange(24))[1] == pytest.approx([0, 0.138], abs=1e-3)


def test_interval_counts_a_repeated_prompt_once(run_eval, tiny):
    def reward(prompts, completions, rows):
        return [row["is_solved"] for row in rows]

    rows = [{"prompt": f"problem {index}", "is_solved": index % 2} for index in range(10)]
    for settings in ({"data": rows * 32}, {"data": rows, "eval_samples": 32}):
        metrics = run_eval(tiny, reward=reward, max_new_tokens=1, **settings)
        assert metrics["intervals"]["objective/scores"] == pytest.approx([0.2366, 0.7634], abs=1e-4)  # Wilson, 5 of 10


def test_intervals_cover_the_true_mean_95_percent_of_the_time():
    rng = np.random.default_rng(0)
    covers_loss = []
    covers_accuracy = []
    for _ in range(400):
        token_counts = rng.integers(1, 50, 100)
        losses = Measurement(token_counts * rng.normal(2, 1, 100), token_counts)
        _, (low, high) = compute_interval(losses, np.arange(100))
        covers_loss.append(low < 2 < high)

        solve_rates = rng.beta(1, 3, (100, 1))
        is_solved = rng.random((100, 16)) < solve_rates
        _, (low, high) = compute_interval(measure_scores(is_solved), np.arange(100))
        covers_accuracy.append(low < 0.25 < high)
    assert 0.92 < np.mean(covers_loss) < 0.98
    assert 0.92 < np.mean(covers_accuracy) < 0.98


def test_eval_refuses_a_model_with_non_finite_outputs(run_eval, tiny, tmp_path):
    weights_path = make_model(tmp_path / "broken") / "model.safetensors"
    tensors = load_file(weights_path)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * np.nan}, weights_path)
    for settings in ({}, {"reward": score_length}):
        with pytest.raises(UserError, match="not finite"):
            run_eval(tmp_path / "broken", ref_model=tiny, **settings)


@pytest.mark.parametrize(
    "script, lr, warning",
    [
        ("sft", 1e-2, ""),
        ("sft", 1e-7, "barely moved.*Raise lr or epochs"),
        ("reward", 1e-7, "barely moved"),
        ("dpo", 1.0, "collapsed.*Lower lr or epochs, or raise beta or sft_weight"),
    ],
)
def test_closing_summary_shows_samples_and_warns_of_a_bad_lr(train, capsys, script, lr, warning):
    train(script, lr=lr)
    output = capsys.readouterr().out
    if warning:
        assert re.search(f"warning: .*{warning}", output)
    else:
        assert "warning" not in output
    assert "TRAINING prompts" in output
    assert re.search(r"before: +\| after:", output)
    first_prompt = make_pairs(1)[0]["prompt"][-1]["content"]
    assert f"\n> {first_prompt}\n" in output


def test_loss_terms_have_their_own_metrics_and_curves(train, pairs, monkeypatch):
    panels = {}
    monkeypatch.setattr(DRAW_FUNCTION, lambda drawn_panels, path: panels.update(drawn_panels))
    for line in read_metrics(train("dpo", sft_weight=0.5, eval_data=pairs)):
        assert line["loss"] == pytest.approx(line["loss/preference"] + 0.5 * line["loss/sft"])
    assert {"loss/sft", "loss/preference", "logps/chosen", "logps/rejected", "rewards/chosen"} <= set(panels)
    del panels["grad_norm"]  # the only metric with no held-out curve
    for curves in panels.values():
        assert [len(curve) for curve in curves.values()] == [3, 2]


def get_signal_handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def test_documented_sweep_skips_its_finished_runs(tiny, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(from nanoalign.launch.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)
    code = code.replace("nanoalign.launch", "launch").replace("data=rows", "data=rows, **small")
    (tmp_path / "sample").symlink_to(ROOT / "sample")
    monkeypatch.chdir(tmp_path)
    namespace = {"small": dict(model=tiny, max_steps=3, max_new_tokens=2, cache_dir="cache", dtype="float32")}
    expected_handlers = get_signal_handlers()
    exec(code, namespace)
    assert get_signal_handlers() == expected_handlers
    first_results = namespace["results"]
    assert len({metrics["eval/rewards/margins"] for _, metrics in first_results}) == 3
    assert (tmp_path / "sweep.png").exists()

    monkeypatch.setattr("shard.build_model", None)
    exec(code, namespace)
    assert namespace["results"] == first_results


def test_sweep_may_add_runs_but_not_change_its_reward(tiny, tmp_path):
    code = f"""import sys
sys.path.append({str(ROOT)!r})
from launch import launch
def reward(prompts, completions, rows):
    return [len(text) for text in completions]
for seed in [0]:
    launch("train_grpo", model={str(tiny)!r}, data=[{{"prompt": "why"}}], reward=reward, max_new_tokens=4,
           seed=seed, out_dir=f"out{{seed}}", cache_dir="cache")
"""

    def run_sweep(source):
        (tmp_path / "sweep.py").write_text(source)
        return subprocess.run([sys.executable, "sweep.py"], cwd=tmp_path, capture_output=True, text=True)

    run_sweep(code)
    extended = run_sweep(code.replace("[0]", "[0, 1]"))
    assert "already finished" in extended.stdout, extended.stderr
    assert (tmp_path / "out1/final").exists(), extended.stderr
    assert "UserError: out0 holds a different run" in run_sweep(code.replace("len(text)", "-len(text)")).stderr


def test_generate_honours_or_refuses_its_flags(tiny, tmp_path, capsys):
    def run_generate(*flags):
        launch("generate", f"--model={tiny}", f"--cache_dir={tmp_path}", "--max_new_tokens=6", *flags)
        return capsys.readouterr().out

    (tmp_path / "prompts.txt").write_text("why is it\nthe cat\n")
    output = run_generate(f"--data={tmp_path}/prompts.txt", "--num_samples=3")
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["prompt"][0]["content"] for line in lines] == ["why is it"] * 3 + ["the cat"] * 3
    assert len({line["completion"][0]["content"] for line in lines}) == 6
    assert len(set(run_generate("--prompt=why", "--num_samples=2").split("---\n"))) == 2
    for flags, refused_setting in [
        (["--lr=1"], "lr"),
        (["--num_samples=2"], "num_samples"),
        (["--prompt=a", "--data=b"], "data"),
        (["--show_samples=1"], "show_samples"),
    ]:
        with pytest.raises(UserError, match=refused_setting):
            run_generate(*flags)
