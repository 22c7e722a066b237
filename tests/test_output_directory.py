"""A run changes only files that it wrote, and removes nothing before its replacement is complete."""

import errno
import os
import random
import shutil
import sys
from contextlib import contextmanager, suppress

import pytest
from helpers import REWARD, SCRIPTS, assert_same_run, interrupt_run, make_pairs, read_metrics, write_jsonl
from safetensors.torch import load_file

from errors import RunAlreadyFinished, UserError
from ops import distributed
from run.checkpoint import read_index, read_state
from run.output_directory import check_shared_filesystem

FILESYSTEM_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "shutil.rmtree"}
USER_FILES = {"notes.txt": "mine", "rollouts.jsonl": "mine too", "final_step_notes.md": "and this"}
# Every interrupted state is checked, and this many are also run to the end. INTERRUPTIONS=1000 runs all.
RERUN_COUNT = int(os.environ.get("INTERRUPTIONS", 5))

filesystem_callbacks = []


def dispatch_audit_event(event, args):
    if filesystem_callbacks and event in FILESYSTEM_EVENTS:
        callback = filesystem_callbacks.pop()  # its own filesystem operations are not reported to it
        try:
            callback(event, args)
        finally:
            filesystem_callbacks.append(callback)


sys.addaudithook(dispatch_audit_event)


@contextmanager
def call_before_each_write(directory, callback):
    """Call `callback(event)` before each operation that changes `directory`."""

    def filter_event(event, args):
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            return
        is_inside_rmtree = event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)  # a path under a dir_fd
        if is_inside_rmtree or str(args[0]).startswith(str(directory)):
            callback(event)

    filesystem_callbacks.append(filter_event)
    try:
        yield
    finally:
        filesystem_callbacks.clear()


def read_tree(directory):
    """Map each relative path to its content, or to None for a directory."""
    paths = sorted(directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None for path in paths}


def restore_tree(directory, tree):
    shutil.rmtree(directory)
    directory.mkdir()
    for name, content in tree.items():
        if content is None:
            (directory / name).mkdir()
        else:
            (directory / name).write_bytes(content)


def count_saved_weights(directory):
    """Count the models and checkpoints under their final names, and assert that each is complete."""
    models = [path for path in directory.rglob("final*") if path.is_dir() and ".partial" not in str(path)]
    checkpoints = [path for path in directory.rglob("checkpoints/*") if ".partial" not in str(path)]
    for model in models:
        assert load_file(model / "model.safetensors")
        assert (model / "config.json").exists()
        assert (model / "tokenizer.json").exists()
    for checkpoint in checkpoints:
        assert read_state(checkpoint)
        assert all(
            (checkpoint / entry.relative_path).exists() for entry in read_index(checkpoint).storage_data.values()
        )
    return len(models) + len(checkpoints)


def prepare_scenario(train, directory, scenario):
    """Fill `directory`, and return the arguments of the command to interrupt."""
    settings = dict(lora_rank=2, batch_size=9, save_every=1, keep_checkpoints=1, show_samples=0, out_dir=directory)
    directory.mkdir()
    for name, text in USER_FILES.items():
        (directory / name).write_text(text)
    if scenario != "start":
        train("sft", **settings)
    changes = {"start": {}, "overwrite": dict(overwrite=True, lr=2e-3), "extend": dict(resume=True)}
    return train.args(epochs=2, **settings | changes[scenario])[1]


def assert_user_files_are_intact(directory):
    assert {name: (directory / name).read_text() for name in USER_FILES} == USER_FILES


def assert_command_finishes(args, directory, expected):
    with suppress(RunAlreadyFinished):
        SCRIPTS["sft"].main(args)
    assert_same_run(directory, expected)
    assert load_file(directory / "adapter/adapter_model.safetensors")
    assert_user_files_are_intact(directory)


@pytest.mark.parametrize("scenario", ["start", "overwrite", "extend"])
def test_kill_at_any_filesystem_operation_loses_nothing(train, tmp_path, scenario):
    """A copy of the directory from just before an operation is what SIGKILL at that moment would leave."""
    directory = tmp_path / "interrupted"
    args = prepare_scenario(train, directory, scenario)
    trees = [read_tree(directory)]

    def take_snapshot(event):
        tree = read_tree(directory)
        if tree != trees[-1]:
            trees.append(tree)

    with call_before_each_write(directory, take_snapshot):
        SCRIPTS["sft"].main(args)
    expected = shutil.copytree(directory, tmp_path / "expected")
    assert len(trees) > 40
    assert not list(directory.glob("overwritten_run*"))

    rerun_indices = random.Random(0).sample(range(len(trees)), min(RERUN_COUNT, len(trees)))
    had_weights = False
    for index, tree in enumerate(trees):
        restore_tree(directory, tree)
        assert_user_files_are_intact(directory)
        has_weights = count_saved_weights(directory) > 0
        assert has_weights or not had_weights, list(tree)
        had_weights = has_weights
        if index in rerun_indices:
            assert_command_finishes(args, directory, expected)


@pytest.mark.parametrize("scenario", ["start", "overwrite", "extend"])
def test_full_disk_at_any_filesystem_operation_is_one_message_and_loses_nothing(train, tmp_path, scenario):
    directory = tmp_path / "interrupted"
    args = prepare_scenario(train, directory, scenario)
    initial_tree = read_tree(directory)
    events = []
    with call_before_each_write(directory, events.append):
        SCRIPTS["sft"].main(args)
    expected = shutil.copytree(directory, tmp_path / "expected")

    for failing_index in random.Random(0).sample(range(len(events)), min(RERUN_COUNT // 2, len(events))):
        restore_tree(directory, initial_tree)
        remaining_operations = iter(range(failing_index))

        def fail_when_disk_is_full(event, remaining_operations=remaining_operations):
            if next(remaining_operations, None) is None and event in ("open", "os.mkdir", "os.rename"):
                raise OSError(errno.ENOSPC, "No space left on device")

        with call_before_each_write(directory, fail_when_disk_is_full):
            try:
                SCRIPTS["sft"].main(args)
            except UserError as error:
                assert "No space left" in str(error)
        assert count_saved_weights(directory) > 0 or scenario == "start"
        assert_command_finishes(args, directory, expected)


@pytest.mark.parametrize("name", ["samples.jsonl", "metrics.jsonl", "run.json", "curves.png", "checkpoints/mine.pt"])
def test_new_run_refuses_to_replace_a_users_file(train, tmp_path, name):
    directory = tmp_path / "experiment"
    path = directory / name
    path.parent.mkdir(parents=True)
    content = write_jsonl(path, make_pairs(1)).read_text()
    data = path if name == "samples.jsonl" else train.defaults["data"]
    with pytest.raises(UserError, match="not a run's file"):
        train("sft", data=data, out_dir=directory, overwrite=True)
    assert path.read_text() == content


def test_output_directory_inside_the_data_directory_is_not_read_as_data(train, tmp_path, monkeypatch):
    data = tmp_path / "data"
    data.mkdir()
    write_jsonl(data / "pairs.jsonl", make_pairs(9))
    actual, args = train.args(data=data, out_dir=data / "out")
    interrupt_run(monkeypatch, 1, lambda: SCRIPTS["sft"].main(args))
    SCRIPTS["sft"].main(args)
    assert_same_run(actual, train("sft"))


def test_overwrite_replaces_only_the_runs_files_and_only_after_a_step(train):
    directory = train("dpo", lora_rank=2, epochs=2)
    (directory / "notes.txt").write_text("mine")
    tree = read_tree(directory)
    failing_reward = "def reward(prompts, completions, rows):\n    return []"
    for script, settings, expected_message in [
        ("dpo", dict(model=directory / "final"), "which it would replace"),
        ("dpo", dict(model=train("sft", model=directory / "final", lora_rank=2) / "adapter"), "which it would replace"),
        ("online_dpo", dict(reward="/no/such/model"), "no directory /no/such/model"),
        ("online_dpo", dict(config=failing_reward), "returned 0 scores"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            train(script, out_dir=directory, overwrite=True, **settings)
        assert read_tree(directory) == tree
    assert len(read_metrics(directory)) == 6

    assert_same_run(train("sft", out_dir=directory, overwrite=True), train("sft"))
    assert (directory / "notes.txt").exists()
    assert not (directory / "adapter").exists()
    assert [path.name for path in (directory / "checkpoints").iterdir()] == ["step_000003"]


@pytest.mark.parametrize("name", ["final/model.gguf", "checkpoints/step_000001_copy", "rollouts.jsonl"])
def test_overwrite_refuses_to_delete_a_file_that_the_user_added(train, name):
    directory = train("sft", max_steps=1)
    (directory / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} is not a run's file"):
        train("grpo", REWARD, out_dir=directory, overwrite=True)
    assert (directory / name).read_text() == "mine"


def test_stopped_run_resumes_under_overwrite(train, monkeypatch, capsys):
    _, args = train.args(overwrite=True)
    interrupt_run(monkeypatch, 2, lambda: SCRIPTS["sft"].main(args))
    SCRIPTS["sft"].main(args)
    assert "resuming from" in capsys.readouterr().out


def test_nodes_must_share_the_output_directory(tmp_path, monkeypatch):
    check_shared_filesystem(tmp_path)
    monkeypatch.setattr(distributed, "all_gather_object", lambda item: [item, False])
    with pytest.raises(UserError, match="rank 1 .* must share out_dir"):
        check_shared_filesystem(tmp_path)
    assert not list(tmp_path.iterdir())
