"""Stopping, failing and resuming: a run loses no finished step."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import REWARD, ROOT, SCRIPTS, assert_same_run, interrupt_run, make_model, read_metrics, run_torchrun

from errors import UserError
from launch import launch
from run import save_triggers
from run.checkpoint import list_checkpoints
from run.stored_run import read_stored_run

FAILING_REWARD = """import os
def reward(prompts, completions, rows):
    _calls.append(1)
    if len(_calls) == {call} and os.environ.get("RANK", "1") == "1":
        raise ConnectionError("the scorer is down")
    return [len(text) for text in completions]
_calls = []
"""


def list_checkpoint_names(output_directory):
    return sorted(path.name for path in (output_directory / "checkpoints").iterdir())


def raise_disk_full(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_unknown_module_names_get_a_suggestion(train):
    with pytest.raises(UserError, match="Did you mean embed_tokens"):
        train("sft", custom_sharded_layers="embed_token")
    with pytest.raises(UserError, match="Did you mean q_proj"):
        train("sft", lora_rank=2, lora_targets="q_prj")


@pytest.mark.parametrize("step", [2, 3])  # inside the first epoch, and at its end
@pytest.mark.parametrize(
    "script, settings",
    [
        ("sft", {}),
        ("reward", {}),
        ("dpo", {}),
        ("dpo", dict(ref_mem_strategy="copy")),
        ("dpo", dict(lora_rank=2)),
        ("online_dpo", dict(config=REWARD, rollout_epochs=2)),
    ],
)
def test_stopped_run_resumes_exactly(train, pairs, tmp_path, monkeypatch, script, settings, step):
    settings = settings | dict(epochs=2, lr_schedule="cosine", eval_data=pairs, eval_every=2)
    actual, args = train.args(**settings)
    interrupt_run(monkeypatch, step, lambda: SCRIPTS[script].main(args))
    shutil.rmtree(tmp_path / "cache")
    assert not (actual / "final").exists()
    SCRIPTS[script].main(args)
    expected = train(script, **settings)
    assert_same_run(actual, expected)
    assert (actual / "samples.jsonl").read_text() == (expected / "samples.jsonl").read_text()


def test_checkpoint_resumes_on_another_world_size(train, tmp_path):
    settings = dict(epochs=2, save_every=2, keep_checkpoints=3)
    (expected,) = train.on_ranks(2, [("dpo", settings)])
    after_step_2 = shutil.ignore_patterns("final", "step_00000[46]")

    on_one_rank = shutil.copytree(expected, tmp_path / "on1", ignore=after_step_2)
    train("dpo", out_dir=on_one_rank, **settings)
    assert_same_run(on_one_rank, expected, 1e-4)

    on_three_ranks = shutil.copytree(expected, tmp_path / "on3", ignore=after_step_2)
    train.on_ranks(3, [("dpo", settings | dict(out_dir=on_three_ranks))])
    assert_same_run(on_three_ranks, expected, 1e-4)


def test_killed_run_resumes_exactly(train):
    """KILLS=20 makes this the long version. With a save at every step, most kills land in one."""
    kill_count = int(os.environ.get("KILLS", 3))
    settings = dict(epochs=3 * kill_count, save_every=1, keep_checkpoints=1)
    rng = random.Random(0)
    actual, args = train.args(**settings)
    for _ in range(kill_count):
        newest = list_checkpoints(actual / "checkpoints")[-1:]
        with subprocess.Popen([sys.executable, "train_dpo.py", *args], cwd=ROOT, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and list_checkpoints(actual / "checkpoints")[-1:] == newest:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert list_checkpoints(actual / "checkpoints")
        assert not (actual / "final").exists()
    SCRIPTS["dpo"].main(args)
    assert_same_run(actual, train("dpo", **settings))


def test_full_disk_during_a_save_leaves_the_previous_checkpoint(train, monkeypatch):
    actual, args = train.args(keep_checkpoints=1, save_every=1)
    interrupt_run(monkeypatch, 1, lambda: SCRIPTS["sft"].main(args))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr("run.checkpoint.write_json", raise_disk_full)
        SCRIPTS["sft"].main(args)
    assert list_checkpoint_names(actual) == ["step_000001"]
    SCRIPTS["sft"].main(args)
    assert_same_run(actual, train("sft"))


def test_full_disk_during_logging_is_one_message_and_saves(train, monkeypatch):
    actual, args = train.args()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="could not write .*No space left"):
        patch.setattr("run.log.Log.write_step", raise_disk_full)
        SCRIPTS["sft"].main(args)
    assert list_checkpoint_names(actual) == ["step_000001"]
    SCRIPTS["sft"].main(args)
    assert_same_run(actual, train("sft"))


def test_model_is_written_when_the_last_checkpoints_do_not_fit(train, pairs, monkeypatch, capsys):
    monkeypatch.setattr("run.checkpoint.write_json", raise_disk_full)
    output_directory = train("sft", save_every=3, eval_data=pairs, eval_every=3, keep_best="loss")
    assert (output_directory / "final/model.safetensors").exists()
    assert list_checkpoint_names(output_directory) == []
    assert capsys.readouterr().out.count("warning: the model is complete, but the run could not write") == 2


def test_hangup_and_failed_export_lose_no_step(train, monkeypatch):
    actual, args = train.args()
    interrupt_run(monkeypatch, 1, lambda: SCRIPTS["sft"].main(args), signal.SIGHUP)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="could not write"):
        patch.setattr("pretrained.writer.save_file", raise_disk_full)
        SCRIPTS["sft"].main(args)
    with monkeypatch.context() as patch:
        patch.setattr("train_sft.accumulate", None)
        SCRIPTS["sft"].main(args)
    assert_same_run(actual, train("sft"))


def test_failed_export_lets_all_ranks_save(train):
    """With one tensor per file, rank 0 fails while the other rank still has parameters to gather."""
    config = "import pretrained.writer as _writer\n_writer.SHARD_BYTES = 1\n_writer.save_file = lambda *_: open('/')"
    output_directory, _ = train.args()
    with pytest.raises(AssertionError, match="could not write the model"):
        train.on_ranks(2, [("sft", dict(config=config, out_dir=output_directory))])
    assert list_checkpoint_names(output_directory) == ["step_000003"]


def test_non_finite_loss_is_named_and_not_applied(train):
    config = "def loss(pairs, cfg):\n    return pairs.margin / (len(pairs.margin) - 1)\n"
    output_directory, args = train.args(config, shuffle=False, save_every=1, micro_batch_tokens=9999)
    with pytest.raises(UserError, match=r"step 3 .*pairs.jsonl, line 9$"):
        SCRIPTS["dpo"].main(args)
    assert list_checkpoint_names(output_directory)[-1] == "step_000002"
    assert not (output_directory / "final").exists()


def test_error_inside_a_rollout_saves(train):
    config = REWARD + "_n = []\ndef loss(pairs, cfg):\n    _n.append(1)\n    return pairs.margin / (len(_n) != 4)\n"
    output_directory, args = train.args(config, rollout_epochs=2, micro_batch_tokens=9999)
    with pytest.raises(UserError, match="step 4 has"):
        SCRIPTS["online_dpo"].main(args)
    assert (output_directory / "checkpoints/step_000003").exists()


@pytest.mark.parametrize("call, step", [(4, 2), (5, 3)])  # in the third rollout, and in the last evaluation
def test_failing_reward_leaves_the_last_finished_step(train, pairs, call, step):
    actual, args = train.args(FAILING_REWARD.format(call=call), eval_data=pairs)
    with pytest.raises(ConnectionError):
        SCRIPTS["online_dpo"].main(args)
    assert list_checkpoint_names(actual) == [f"step_{step:06d}"]
    with (actual / "metrics.jsonl").open("a") as file:
        file.write("\n")
    train("online_dpo", REWARD, eval_data=pairs, out_dir=actual, resume=True)
    expected = train("online_dpo", REWARD, eval_data=pairs)
    assert_same_run(actual, expected)
    assert read_stored_run(actual).history[1]["step"] == step
    for name in ("samples.jsonl", "rollouts.jsonl"):
        assert (actual / name).read_text() == (expected / name).read_text()


def test_failing_reward_on_one_rank_lets_all_ranks_save(train):
    output_directory, args = train.args(FAILING_REWARD.format(call=2))
    result = run_torchrun(2, "train_online_dpo.py", *args)
    assert result.returncode
    assert result.stderr.count("ConnectionError: the scorer is down") == 1
    assert "leaked semaphore" not in result.stderr
    assert (output_directory / "checkpoints/step_000001").exists()


def test_error_on_one_rank_ends_all_ranks_with_one_message(train):
    config = "import os\ndef reward(prompts, completions, rows):\n"
    config += "    return [float(['0', 'nan'][int(os.environ['RANK'])])] * len(rows)\n"
    result = run_torchrun(2, "train_online_dpo.py", *train.args(config)[1])
    assert result.returncode
    assert result.stderr.count("error: reward reward returned nan") == 1
    assert "Connection" not in result.stderr


def test_out_of_memory_names_the_settings_that_help(train):
    config = "import torch\ndef loss(pairs, cfg):\n    return torch.empty(2**58)\n"
    result = run_torchrun(2, "train_dpo.py", *train.args(config)[1])
    assert result.returncode
    assert result.stderr.count("error: out of memory. Lower micro_batch_tokens") == 1


def test_ctrl_c_before_the_first_step_prints_no_traceback(train):
    _, args = train.args("import signal\nsignal.default_int_handler(signal.SIGINT, None)")
    result = subprocess.run([sys.executable, "train_sft.py", *args], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (130, "stopped")


def test_slow_save_lengthens_the_save_interval(train, monkeypatch):
    monkeypatch.setattr(save_triggers, "MIN_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(save_triggers, "ASSUMED_WRITE_BYTES_PER_SECOND", 1e30)
    monkeypatch.setattr(save_triggers, "MAX_SAVE_TIME_FRACTION", 1e-9)
    assert list_checkpoint_names(train("sft", keep_checkpoints=9)) == ["step_000001", "step_000003"]


def test_keep_best_keeps_the_best_checkpoint(train, pairs, tmp_path):
    settings = dict(eval_fraction=0.3, eval_every=1, keep_best="loss", epochs=8, lr=3e-2, save_every=1)
    output_directory = train("sft", **settings)
    metrics = read_metrics(output_directory)
    best = min(metrics, key=lambda line: line["eval/loss"])
    (path,) = output_directory.glob("checkpoints/best_*")
    assert path.name == f"best_step_{best['step']:06d}"
    assert best["step"] < len(metrics) - 2
    with pytest.raises(UserError, match=f"python export.py {path}"):
        train("sft", model=path)
    subprocess.run([sys.executable, ROOT / "export.py", path, tmp_path / "best"], check=True)
    settings = dict(model=tmp_path / "best/final", data=pairs, eval_fraction=0.3, dtype="float32", cache_dir=tmp_path)
    assert launch("eval", **settings).metrics["loss"] == pytest.approx(best["eval/loss"], rel=1e-5)
    with pytest.raises(UserError, match="no held-out metric los. There are: loss"):
        train("sft", eval_data=pairs, eval_every=1, keep_best="los")


def test_keep_best_offers_nothing_worse_than_the_starting_model(train, pairs, capsys):
    output_directory = train("sft", eval_data=pairs, eval_every=1, keep_best="loss", lr=3.0)
    metrics = read_metrics(output_directory)
    assert min(line["eval/loss"] for line in metrics) > metrics[0]["eval/start/loss"]
    assert not list(output_directory.glob("checkpoints/best_*"))
    assert "no evaluation had a better held-out loss than the starting model" in capsys.readouterr().out


def test_ref_model_gives_the_same_loss_under_every_strategy(train, tiny, tmp_path):
    other = make_model(tmp_path / "other", seed=1)
    jobs = [{}, dict(ref_mem_strategy="copy"), dict(lora_rank=2)]
    actual = [read_metrics(train("dpo", ref_model=other, batch_size=9, **job))[0]["loss"] for job in jobs]
    settings = {name: train.defaults[name] for name in ("model", "data", "cache_dir", "dtype")}
    expected = launch("eval", ref_model=other, **settings).metrics["loss"]
    assert actual == pytest.approx([expected] * 3, rel=1e-4)
    assert abs(expected - 0.693) > 0.05
    assert_same_run(train("dpo", ref_model=shutil.copytree(tiny, tmp_path / "same")), train("dpo"))
