"""A run is never taken for another, and --resume keeps the base model, the data position and the held-out rows."""

import argparse
import collections
import decimal
import functools
import json
import logging
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    REWARD,
    ROOT,
    SCRIPTS,
    assert_same_run,
    interrupt_run,
    make_model,
    make_pairs,
    read_metrics,
    write_jsonl,
)

from configurator import load_config
from errors import RunAlreadyFinished, UserError
from launch import launch
from pretrained import hub
from run import Run
from run.fingerprint import serialize_setting
from run.output_directory import lock_directory
from run.stored_run import read_stored_run

HELPER_LOSS = "import my_helper\n_answer_logps = answer_logps\n"
HELPER_LOSS += "def answer_logps(*args):\n    return my_helper.GAIN * _answer_logps(*args)\n"


def read_history(output_directory):
    return read_stored_run(output_directory).history


def serialize_reward(source, **global_values):
    """Execute `source` as a notebook cell would, and return its reward as config.json stores it."""
    namespace = {"__name__": "cell"} | global_values
    exec(compile(source, "/notebook/cell.py", "exec"), namespace)
    return serialize_setting(namespace["reward"])


def test_edited_script_or_helper_is_another_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    text = (ROOT / "train_sft.py").read_text().replace("\nclass Settings", f"\n{HELPER_LOSS}\nclass Settings")
    script = tmp_path / "train_mine.py"
    script.write_text(text)
    helper = tmp_path / "my_helper.py"
    helper.write_text("GAIN = 1\n")
    config_text = "_token = 'hush'\nmicro_batch_tokens = 50\ndef map_row(row):\n    return _token and row"
    output_directory, args = train.args(config_text)

    def launch_until_signal():
        with pytest.raises(KeyboardInterrupt):
            launch(script, *args)
        sys.exit(143)

    def assert_is_another_run(edited_name):
        del sys.modules["my_helper"]
        with pytest.raises(UserError, match=f"code has changed in .*{edited_name}.*--resume.*--overwrite"):
            launch(script, *args)

    interrupt_run(monkeypatch, 1, launch_until_signal)
    script.write_text(text.replace("my_helper.GAIN", "2 * my_helper.GAIN"))
    assert_is_another_run("train_mine.py")
    script.write_text(text)
    helper.write_text("GAIN = 2")
    with pytest.raises(UserError, match="changed since this process imported it"):
        launch(script, *args)
    assert_is_another_run("my_helper.py")

    # Docstrings, comments, layout and memory settings are no change.
    helper.write_text("GAIN = 1\n")
    del sys.modules["my_helper"]
    script.write_text(text.replace('"""', '"""Edited. ', 1).replace("\ndef main", "# a comment\n\n\ndef main"))
    config = tmp_path / "config1.py"
    config.write_text(config.read_text().replace("= 50", "= 500"))
    assert launch(script, *args) == (output_directory, read_metrics(output_directory)[-1])
    assert len(read_history(output_directory)) == 1
    copies = output_directory / "source/0"
    assert sorted(path.name for path in copies.iterdir()) == ["config1.py", "my_helper.py", "train_mine.py"]
    assert (copies / "train_mine.py").read_text() == text
    assert not [path for path in output_directory.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]
    del sys.modules["my_helper"]


def test_fingerprint_excludes_libraries_and_display_code(train, tmp_path, monkeypatch):
    for name in ("pip_package/__init__.py", "pip_package-1.0.dist-info/RECORD", "user_package/__init__.py"):
        path = tmp_path / "target" / name  # as from pip install --target
        path.parent.mkdir(parents=True)
        path.write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "target")
    files = read_stored_run(train("sft", "import pip_package, user_package, plot")).record["code"]
    assert any("user_package" in name for name in files)
    assert not any("pip_package" in name for name in files)
    assert {"engine.py", "run/probe.py", "plot.py", "run/curves.py"} & set(files) == {"engine.py", "run/probe.py"}


def test_changed_reward_is_another_run(train):
    scorer = "class _Scorer:\n    def __init__(self, k): self.k = k\n"
    scorer += "    def __call__(self, prompts, completions, rows): return [self.k * len(x) for x in completions]\n"
    scorer += "reward = _Scorer({})"
    output_directory = train("online_dpo", scorer.format(1), max_steps=1)
    with pytest.raises(UserError, match="reward was"):
        train("online_dpo", scorer.format(2), max_steps=1, out_dir=output_directory)

    weighted = "reward = {{(lambda p, c, r: [{}len(x) for x in c]): 1.0}}"
    output_directory = train("online_dpo", weighted.format("+"), max_steps=1)
    with pytest.raises(UserError, match="code has changed"):
        train("online_dpo", weighted.format("-"), max_steps=1, out_dir=output_directory)

    reward_run = train("reward", max_steps=1)
    output_directory = train("online_dpo", reward=reward_run / "final", max_steps=1)
    train("reward", max_steps=2, out_dir=reward_run, overwrite=True)
    with pytest.raises(UserError, match="model in reward has changed"):
        train("online_dpo", reward=reward_run / "final", max_steps=1, out_dir=output_directory)


def test_different_run_is_refused_and_left_unchanged(train, tmp_path):
    config = "_key = 'hush'\ndef loss(pairs, cfg):\n    return -pairs.margin * len(_key)\n"
    output_directory = train("dpo", config)
    contents = {path: path.read_bytes() for path in output_directory.rglob("[!.]*") if path.is_file()}
    assert b"hush" not in contents[output_directory / "config.json"]
    for script, settings, expected_message in [
        ("dpo", dict(beta=0.5), "beta was 0.1 and is now 0.5"),
        ("dpo", dict(config=config.replace("hush", "other")), "loss was"),
        ("dpo", dict(data=write_jsonl(tmp_path / "other.jsonl", make_pairs(9, 1))), "data has changed"),
        ("dpo", dict(model=make_model(tmp_path / "other")), "model has changed"),
        ("sft", {}, "script has changed"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            train(script, out_dir=output_directory, **{"config": config} | settings)
    with pytest.raises(UserError, match="not a run's"):
        train("dpo", out_dir=tmp_path / "other")
    with lock_directory(output_directory), pytest.raises(UserError, match="another process"):
        train("dpo", config, out_dir=output_directory)
    with pytest.raises(SystemExit) as finished:
        train("dpo", config, out_dir=output_directory, micro_batch_tokens=7)
    assert not finished.value.code
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_config_function_hash_covers_the_globals_that_it_uses(tmp_path):
    def serialize_with(words):
        path = tmp_path / "config.py"
        path.write_text(f"_WORDS = {words}\ndef reward(p, c, r):\n    return [sum(w in x for w in _WORDS) for x in c]")
        return serialize_setting(load_config(SCRIPTS["online_dpo"].Settings, [str(path)]).reward)

    assert serialize_with(["a"]) == serialize_with(["a"]) != serialize_with(["b"])


@pytest.mark.parametrize(
    "source",
    [
        "def reward(): return VALUE",
        "def reward(weight=VALUE): pass\ndel VALUE",
        "def reward(*, weight=VALUE): pass\ndel VALUE",
        "def reward(): return lambda: lambda: VALUE",
        "reward = (lambda weight: lambda: weight)(VALUE)",
        "import functools\nreward = functools.partial(max, VALUE)",
        "import functools\n@functools.cache\ndef helper(): return VALUE\ndef reward(): return helper()",
        "class R:\n    def __call__(self): return helper()\ndef helper(): return VALUE\nreward = R()",
        "class R:\n    def __call__(self): pass\nreward = R()\nreward.weight = VALUE",
        "class Base:\n    weight = VALUE\nclass R(Base):\n    def __call__(self): pass\nreward = R()",
        "import types\nhelper = types.ModuleType('helper')\nhelper.weight = VALUE\ndef reward(): return helper.weight",
        "import dataclasses\n@dataclasses.dataclass\nclass R:\n    weight: int\nreward = R(VALUE)",
        "import pydantic\nclass R(pydantic.BaseModel):\n    weight: int\nreward = R(weight=VALUE)",
        "from random import choice, random\nrandom()\ndef reward(): return choice([random(), VALUE])",
        "from numpy.random import rand\nrand()\ndef reward(): return rand(VALUE)",
        "reward = [lambda x: +x, lambda x: -x][VALUE - 1]",
    ],
)
def test_hook_hash_covers_every_way_to_reach_a_value(source):
    first, repeated, changed = (serialize_reward(source, VALUE=value) for value in (1, 1, 2))
    assert first == repeated != changed


@pytest.mark.parametrize(
    "make_value",
    [
        lambda number: argparse.Namespace(weight=number),
        lambda number: re.compile(str(number)),
        lambda number: re.compile("a", re.IGNORECASE if number == 1 else 0),
        lambda number: decimal.Decimal(number),
        lambda number: collections.defaultdict(int, weight=number),
        lambda number: collections.deque([number]),
        lambda number: {"a", str(number)},
        lambda number: np.arange(10**6) * number,
        lambda number: torch.full((2,), number, dtype=torch.bfloat16),
        lambda number: [np.mean, np.max][number - 1],
        lambda number: functools.partial(torch.optim.AdamW, eps=number),
        lambda number: [number, threading.Lock(), ThreadPoolExecutor(), logging.getLogger("grader")],
    ],
)
def test_hook_hash_covers_library_objects(make_value):
    first, repeated, changed = (serialize_reward("def reward(): return VALUE", VALUE=make_value(n)) for n in (1, 1, 2))
    assert first == repeated != changed


def test_hook_that_cannot_be_compared_is_another_run_and_resumes_on_request(train):
    config = "_rows = (number for number in range(9))\ndef map_row(row):\n    return row\n"
    config += "def loss(pairs, cfg):\n    return _rows and -pairs.margin\n"
    output_directory = train("dpo", config, max_steps=1)
    with pytest.raises(UserError, match="loss holds an object that cannot be compared.*--resume"):
        train("dpo", config, max_steps=1, out_dir=output_directory)
    with pytest.raises(RunAlreadyFinished):
        train("dpo", config, max_steps=1, out_dir=output_directory, resume=True)


@pytest.mark.parametrize("script, settings", [("dpo", {}), ("dpo", dict(lora_rank=2)), ("grpo", dict(config=REWARD))])
def test_finished_run_is_extended(train, pairs, capsys, script, settings):
    settings = settings | dict(eval_data=pairs, eval_every=3)
    actual = train(script, **settings)
    first_model = (actual / "final/model.safetensors").read_bytes()
    train(script, out_dir=actual, epochs=2, resume=True, **settings)
    assert "continuing over these changes: epochs was 1 and is now 2" in capsys.readouterr().out
    assert_same_run(actual, train(script, epochs=2, **settings))
    assert read_history(actual)[1]["step"] == 3
    assert read_history(actual)[1]["changes"] == ["epochs was 1 and is now 2"]
    assert (actual / "final_step_000003/model.safetensors").read_bytes() == first_model


def test_resume_with_no_steps_left_returns_the_result_and_records_the_change(train):
    output_directory, args = train.args()
    expected = launch("train_dpo", *args)
    assert launch("train_dpo", *args, beta=0.5, resume=True) == expected
    assert read_history(output_directory)[1]["changes"] == ["beta was 0.1 and is now 0.5"]
    assert launch("train_dpo", *args, beta=0.5) == expected
    assert [path.name for path in output_directory.glob("final*")] == ["final"]


def test_resume_refuses_changes_that_would_corrupt_the_run(train, tmp_path, monkeypatch):
    settings = dict(lora_rank=2, dtype="bfloat16", batch_size=2)
    output_directory, args = train.args(**settings)
    interrupt_run(monkeypatch, 2, lambda: SCRIPTS["sft"].main(args))
    for change, expected_message in [
        (dict(model=make_model(tmp_path / "other", seed=1, tie_word_embeddings=True)), "base model is not the one"),
        (dict(batch_size=4), "some rows would be skipped"),
        (dict(seed=1), "some rows would be skipped"),
        (dict(data=write_jsonl(tmp_path / "more.jsonl", make_pairs(12))), "never be trained. Raise epochs"),
        (dict(dtype="float32"), "dither.*--dtype=bfloat16"),
        (dict(max_steps=1), "has done 2 steps"),
    ]:
        with pytest.raises(UserError, match=f"cannot resume .*{expected_message}.*export.py"):
            train("sft", out_dir=output_directory, resume=True, **settings | change)
    with pytest.raises(UserError, match=r"lora_A has shape \[2, 32\], expected \[4, 32\]"):
        train("sft", out_dir=output_directory, resume=True, **settings | dict(lora_rank=4))
    SCRIPTS["sft"].main(args)
    assert len(read_history(output_directory)) == 1


def test_resume_extends_a_run_whose_last_batch_was_short(train):
    output_directory = train("grpo", REWARD, episodes=6, num_samples=2)
    train("grpo", REWARD, episodes=9, num_samples=2, out_dir=output_directory, resume=True)
    assert len(read_metrics(output_directory)) == 3


def test_resume_keeps_the_held_out_prompts_when_the_data_grows(train, tmp_path, monkeypatch):
    splits = []
    finish = Run.finish

    def record_split_and_finish(run):
        splits.append((set(run.train.prompt_keys), set(run.held_out.prompt_keys)))
        return finish(run)

    monkeypatch.setattr(Run, "finish", record_split_and_finish)
    data = write_jsonl(tmp_path / "growing.jsonl", make_pairs(40))
    settings = dict(data=data, batch_size=64, show_samples=0)
    output_directory = train("sft", eval_fraction=0.2, **settings)
    write_jsonl(data, make_pairs(50))
    with pytest.raises(UserError, match="held-out rows cannot change. Pass --eval_fraction=0.2"):
        train("sft", eval_fraction=0.5, epochs=2, out_dir=output_directory, resume=True, **settings)
    train("sft", eval_fraction=0.2, epochs=2, out_dir=output_directory, resume=True, **settings)
    (first_train, first_held_out), (second_train, second_held_out) = splits
    assert first_held_out
    assert second_held_out == first_held_out
    assert second_train > first_train
    with pytest.raises(RunAlreadyFinished):
        train("sft", eval_fraction=0.2, epochs=2, out_dir=output_directory, **settings)


def test_resume_keeps_the_hub_commit(train, tiny, tmp_path, monkeypatch):
    snapshots = {commit: make_model(tmp_path / commit, seed=seed) for seed, commit in enumerate(("a" * 40, "b" * 40))}

    def set_hub_head(head):
        monkeypatch.setattr(hub, "download_snapshot", lambda repo_id, revision, _: snapshots[revision or head])

    set_hub_head("a" * 40)
    actual, args = train.args(model="org/model", lora_rank=2)
    interrupt_run(monkeypatch, 1, lambda: SCRIPTS["sft"].main(args))
    set_hub_head("b" * 40)
    SCRIPTS["sft"].main(args)
    assert json.loads((actual / "run.json").read_text())["Hub commits"]["org/model"] == "a" * 40
    assert_same_run(actual, train("sft", model=snapshots["a" * 40], lora_rank=2))
    assert read_stored_run(train("sft", model="org/model")).record["Hub commits"] == {"org/model": "b" * 40}


def test_launch_preserves_the_callers_random_state(train):
    def seed_generators():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    def draw_numbers():
        return random.random(), np.random.rand(), torch.rand(()).item()

    seed_generators()
    expected = draw_numbers()
    seed_generators()
    launch("train_sft", *train.args(max_steps=1)[1])
    assert draw_numbers() == expected
