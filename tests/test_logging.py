"""What a run logs and displays: wandb, profiler traces, curves, the progress bar and rollouts."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import ROOT, SCRIPTS, interrupt_run, read_metrics, write_jsonl

import show_rollouts
from errors import UserError
from files import iter_log
from plot import plot_runs
from run.curves import read_curves

TWO_REWARDS = """
def _length(prompts, completions, rows):
    return [len(text) for text in completions]
def _constant(prompts, completions, rows):
    return [0.5] * len(completions)
reward = {_length: 1.0, _constant: 2.0}
"""
WANDB_HEADER_BYTES = 7  # of a .wandb file, and of each record in it


def read_wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    records = []
    start = WANDB_HEADER_BYTES
    while start < len(data):
        body_start = start + WANDB_HEADER_BYTES
        end = body_start + int.from_bytes(data[start + 4 : start + 6], "little")
        records.append(Record.FromString(data[body_start:end]))
        start = end
    return records


def parse_wandb_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@contextmanager
def serve_failing_wandb(accepts_init):
    """Yield the URL of a server that returns HTTP 503, at once or after it has created the run."""
    bucket = {"id": "id", "name": "run", "displayName": "run", "project": {"name": "p", "entity": {"name": "e"}}}
    data = {"viewer": {"id": "id", "entity": "e", "username": "e"}, "upsertBucket": {"bucket": bucket}}
    is_up = threading.Event()
    if accepts_init:
        is_up.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200 if is_up.is_set() else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())
            if b"upsertBucket" in request:
                is_up.clear()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_show_rollouts(monkeypatch, capsys, *args):
    capsys.readouterr()
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "argv", ["show_rollouts.py", *map(str, args)])
    show_rollouts.main()
    return capsys.readouterr().out


def test_resumed_run_continues_its_wandb_run_and_writes_traces(train, pairs, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    calls = []
    original_log = wandb.Run.log

    def record_and_log(wandb_run, data, step, **options):
        calls.append((wandb_run.id, step, data))
        original_log(wandb_run, data, step, **options)

    monkeypatch.setattr(wandb.Run, "log", record_and_log)
    settings = dict(wandb_project="p", eval_data=pairs, save_every=1, epochs=2, profile_steps=2, keep_checkpoints=9)
    output_directory, args = train.args(**settings)
    interrupt_run(monkeypatch, 4, lambda: SCRIPTS["sft"].main(args))
    shutil.rmtree(output_directory / "checkpoints/step_000004")
    SCRIPTS["sft"].main(args)
    wandb.teardown()
    run_ids, steps, payloads = zip(*calls, strict=True)
    assert list(steps) == [line["step"] for line in read_metrics(output_directory)] == [1, 2, 3, 4, 5, 6]
    assert len(set(run_ids)) == 1
    assert payloads[-1]["samples"].columns == ["step", "prompt", "answer"]
    assert json.loads((output_directory / "trace_step2_rank0.json").read_text())["traceEvents"]


@pytest.mark.parametrize("target", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_wandb_error_does_not_end_the_run(train, monkeypatch, capsys, target):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    with monkeypatch.context() as patch:
        patch.setattr(target, None)
        output_directory = train("sft", wandb_project="p")
    wandb.teardown()
    assert (output_directory / "final").exists()
    assert capsys.readouterr().out.count("wandb failed (TypeError: 'NoneType' object is not callable)") == 1


@pytest.mark.parametrize("accepts_init", [False, True])
def test_wandb_outage_delays_the_exit_by_a_bounded_time(train, tmp_path, accepts_init):
    config = "import run.wandb_logger as _logger\n_logger.TIMEOUT_SECONDS = 3"
    output_directory, args = train.args(config, wandb_project="p", show_samples=0)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path), "NO_PROXY": "*"}
    with serve_failing_wandb(accepts_init) as url:
        command = [sys.executable, "train_sft.py", *args]
        environment["WANDB_BASE_URL"] = url
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert time.time() - (output_directory / "run.json").stat().st_mtime < 30
    model_is_first = result.stdout.index("the model is in") < result.stdout.index("wandb failed")
    assert model_is_first == accepts_init, result.stdout


def test_only_rank_0_writes_to_wandb(train, pairs, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    (output_directory,) = train.on_ranks(2, [("dpo", dict(wandb_project="p", eval_data=pairs, beta=0.25))])
    (log_path,) = output_directory.glob("wandb/offline-run-*/*.wandb")
    records = read_wandb_records(log_path)
    configs = [parse_wandb_items(record.run.config.update) for record in records if record.HasField("run")]
    assert configs[0]["beta"] == 0.25
    history = [parse_wandb_items(record.history.item) for record in records if record.HasField("history")]
    assert [line["loss"] for line in history] == [line["loss"] for line in read_metrics(output_directory)]

    expected = [sample["answer"] for sample in iter_log(output_directory / "samples.jsonl")]
    actual = []
    for path in sorted(log_path.parent.rglob("samples*.table.json")):
        actual += [row[2] for row in json.loads(path.read_text())["data"]]
    assert expected
    assert actual == expected


def test_curves_are_drawn_and_overlaid(train, pairs, tmp_path):
    first = train("dpo", eval_data=pairs)
    second = train("sft", out_dir=tmp_path / r"$\odd$")
    curves = read_curves(first)
    assert curves["loss"] == [(line["step"], line["loss"]) for line in read_metrics(first)]
    assert [step for step, _ in curves["eval/loss"]] == [0, 3]
    with (second / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    plot_runs([first, second], tmp_path / "both.png")
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in (first / "curves.png", tmp_path / "both.png"))
    with pytest.raises(UserError, match="They have: .*grad_norm"):
        plot_runs([first], tmp_path / "none.png", ["los"])
    with pytest.raises(UserError, match="cannot read .*metrics.jsonl"):
        plot_runs([tmp_path], tmp_path / "none.png")


def test_online_curves_progress_bar_and_summary_lead_with_the_rewards(train, monkeypatch, capsys):
    titles = []
    monkeypatch.setattr("run.curves.draw_panels", lambda panels, path: titles.extend(panels))
    train("grpo", TWO_REWARDS, num_samples=2)
    output = capsys.readouterr()
    assert titles[:4] == ["objective/scores", "rewards/_length/mean", "rewards/_constant/mean", "loss"]
    assert "objective/scores=" in output.err
    assert "warning: reward _constant never varied" in output.out
    assert "warning: reward _length" not in output.out


def test_rollouts_are_truncated_on_resuming_and_can_be_shown(train, monkeypatch, capsys):
    output_directory, args = train.args(TWO_REWARDS, num_samples=3, save_every=1)
    SCRIPTS["grpo"].main(args)
    path = output_directory / "rollouts.jsonl"
    expected = path.read_text()
    assert [record["step"] for record in iter_log(path)] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    shutil.rmtree(output_directory / "final")
    shutil.rmtree(output_directory / "checkpoints/step_000003")
    SCRIPTS["grpo"].main(args)
    assert path.read_text() == expected
    actual = run_show_rollouts(monkeypatch, capsys, output_directory)
    assert actual.startswith("=== step 3 ===")
    assert actual.count("_constant 0.5") == 3


def test_show_rollouts_sorts_by_score_and_escapes_text(tmp_path, monkeypatch, capsys):
    def make_record(step, completion, score):
        messages = [{"role": "user", "content": "2+2\x1b[2J"}]
        record = {"step": step, "row": 0, "messages": messages, "completion": completion, "rewards": {"correct": score}}
        return record | {"score": score, "finish_reason": "stop"}

    records = [make_record(1, "", None), make_record(1, "5\n--- score 9", 0.0), make_record(1, "4\r", 1.0)]
    write_jsonl(tmp_path / "rollouts.jsonl", [*records, make_record(2, "later", 1.0)])
    assert run_show_rollouts(monkeypatch, capsys, tmp_path, "--step=1").splitlines() == [
        *("=== step 1 ===", "user:", r"    2+2\x1b[2J", ""),
        *("--- score 1 | correct 1 | finish_reason stop", r"    4\r", ""),
        *("--- score 0 | correct 0 | finish_reason stop", "    5", "    --- score 9", ""),
        *("--- score none | correct none | finish_reason stop", "    (empty)", ""),
    ]
    with pytest.raises(UserError, match="no step 7. Its steps are from 1 to 2"):
        run_show_rollouts(monkeypatch, capsys, tmp_path, "--step=7")
    with pytest.raises(UserError, match="has no samples"):
        run_show_rollouts(monkeypatch, capsys, tmp_path / "missing")
