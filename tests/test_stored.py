"""Runs stored in formats 1 and 2 still resume and export. The scripts in stored/ wrote the archives."""

import pickle
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SCRIPTS,
    assert_same_run,
    load_flat_weights,
    make_pairs,
    measure_retained_update,
    read_metrics,
    write_jsonl,
)
from safetensors.torch import load_file

import export
from errors import RunAlreadyFinished, UserError
from files import iter_log

SCRIPT_BY_RUN = {"dpo": "dpo", "bf16": "sft", "lora": "sft", "reward": "reward"}
FLAGS_BY_RUN = {"bf16": ["--dtype=bfloat16", "--lr=1e-5"], "lora": ["--lora_rank=2"]}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


def extract_archive(format_version):
    with tarfile.open(ROOT / f"tests/stored/format{format_version}.tar.xz") as archive:
        archive.extractall(filter="data")


def run_script(name, output_directory, *flags):
    args = ["config.py", f"--out_dir={output_directory}", "--cache_dir=cache", *FLAGS_BY_RUN.get(name, []), *flags]
    if name != "online":
        return SCRIPTS[SCRIPT_BY_RUN[name]].main(args)
    # The current script seeds each evaluation by its step, so only the released one reproduces the stored scores.
    with tarfile.open(ROOT / "tests/stored/released_scripts.tar.xz") as archive:
        archive.extract("scripts/train_online_dpo.py", filter="data")
    return runpy.run_path("scripts/train_online_dpo.py")["main"](args)


def remove_judge_metrics(output_directory):
    """A run with no judge no longer logs them."""
    records = []
    for record in read_metrics(output_directory):
        records.append({name: value for name, value in record.items() if "judge/" not in name})
    write_jsonl(output_directory / "metrics.jsonl", records)


def resume_from_step_3(name):
    ignore = shutil.ignore_patterns("final", "step_00000[4-9]")
    output_directory = shutil.copytree(name, Path("resumed"), ignore=ignore)
    run_script(name, output_directory, "--resume")
    return output_directory


def export_checkpoint(monkeypatch, path):
    monkeypatch.setattr(sys, "argv", ["export.py", str(path), "exported"])
    export.main()


@pytest.mark.parametrize(
    "format_version, name",
    [(1, "dpo"), (1, "lora"), (1, "reward"), (1, "online"), (2, "dpo"), (2, "lora"), (2, "online")],
)
def test_stored_run_resumes_with_its_own_held_out_rows(format_version, name, capsys):
    """The stored metrics include the last evaluation, so they match only on the same held-out rows."""
    extract_archive(format_version)
    remove_judge_metrics(Path(name))
    assert_same_run(resume_from_step_3(name), Path(name), 1e-5)
    assert "resuming from" in capsys.readouterr().out


@pytest.mark.parametrize("format_version", [1, 2])
def test_finished_stored_run_is_another_run_until_it_is_resumed(format_version):
    extract_archive(format_version)
    with pytest.raises(UserError, match="holds a different run.*code.*--resume"):
        run_script("online", "online")
    for flags in (["--resume"], []):
        with pytest.raises(RunAlreadyFinished) as finished:
            run_script("online", "online", *flags)
        assert not finished.value.code
        assert finished.value.result.metrics == read_metrics(Path("online"))[-1]


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_run_keeps_its_held_out_rows_when_the_data_grows(format_version):
    extract_archive(format_version)
    write_jsonl(Path("more.jsonl"), make_pairs(6, seed=1))
    flags = ["--resume", "--epochs=4", "--data=pairs.jsonl,more.jsonl"]
    with pytest.raises(UserError, match="held-out rows can be recovered only from its own data"):
        run_script("lora", "lora", *flags)
    with pytest.raises(RunAlreadyFinished):
        run_script("lora", "lora", "--resume")
    run_script("lora", "lora", *flags)
    samples = list(iter_log(Path("lora/samples.jsonl")))
    assert samples[-1]["step"] > 4
    for actual, expected in zip(samples[-3:], samples[:3], strict=True):
        assert actual["prompt"] in expected["prompt"]  # format 1 stored the rendered prompt


def test_stored_run_is_overwritten():
    extract_archive(1)
    run_script("dpo", "lora", "--overwrite")
    assert_same_run(Path("lora"), run_script("dpo", "new").folder)
    assert not Path("lora/adapter").exists()


@pytest.mark.parametrize("name", ["dpo", "lora", "online"])
def test_format_2_checkpoint_exports_the_stored_model(monkeypatch, name):
    extract_archive(2)
    export_checkpoint(monkeypatch, max(Path(name, "checkpoints").iterdir()))
    expected_paths = list(Path(name).glob("*/*.safetensors"))
    assert len(expected_paths) == (2 if name == "lora" else 1)
    for expected_path in expected_paths:
        actual = load_file("exported" / expected_path.relative_to(name))
        torch.testing.assert_close(actual, load_file(expected_path), rtol=0, atol=1e-7)


def test_format_1_bfloat16_run_resumes_and_exports_with_all_updates(monkeypatch):
    extract_archive(1)
    retained = measure_retained_update(Path("model"), Path("bf16/final"), resume_from_step_3("bf16") / "final")
    assert retained == pytest.approx(1, abs=0.2)
    export_checkpoint(monkeypatch, "bf16/checkpoints/step_000003")
    update = load_flat_weights(Path("exported/final")) - load_flat_weights(Path("model"))
    assert (update != 0).float().mean() > 0.99
    assert update.abs().max() < 3e-5


def test_opening_a_checkpoint_runs_no_code(monkeypatch):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    extract_archive(1)
    Path("dpo/checkpoints/step_000003/.metadata").write_bytes(pickle.dumps(TouchOnUnpickle()))
    with pytest.raises(UserError, match="not a part of a checkpoint"):
        export_checkpoint(monkeypatch, "dpo/checkpoints/step_000003")
    with pytest.raises(UserError, match="not a part of a checkpoint"):
        resume_from_step_3("dpo")
    assert not Path("ran").exists()
