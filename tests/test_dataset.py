"""The held-out split, the columns that reach a reward, long documents, the cache key, and Hub dataset errors."""

import datetime
import errno
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from data_helpers import DataReader, make_dialogue
from datasets.exceptions import DatasetGenerationError, DatasetNotFoundError
from helpers import ROOT, write_jsonl
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from data import load_data
from errors import UserError
from formats.cache import get_source_files, iter_mapped_rows
from formats.cache_writer import CacheWriter
from formats.sources import find_sources


@pytest.fixture
def read(tmp_path):
    return DataReader(tmp_path)


def make_rows(count):
    return [{"prompt": f"p{index}", "completion": "c"} for index in range(count)]


def test_trained_prompt_is_never_held_out_when_data_grows_or_seed_changes(read):
    trained_keys = set()
    for seed, count in enumerate([5, 10, 200, 210]):
        read.load(make_rows(count), eval_fraction=0.1, seed=seed)
        assert read.held_out and not trained_keys & set(read.held_out.get_prompt_keys())
        trained_keys |= set(read.data.get_prompt_keys())
    assert 10 <= len(read.held_out) <= 32


def test_stored_keys_are_held_out_exactly(read):
    read.load(make_rows(100), eval_fraction=0.1)
    stored_keys = read.held_out.get_prompt_keys()
    read.load(make_rows(300), eval_fraction=0.1)
    train, held_out = load_data(read.cfg, read.load_chat(), "dialogues", held_out_keys=stored_keys)
    assert held_out.get_prompt_keys() == stored_keys
    assert train.get_prompt_keys() == read.data.get_prompt_keys()


def test_sampling_passes_every_column_unchanged(read, tmp_path):
    row = {"prompt": make_dialogue("U"), "label": b"yes", "answer": [1, 2], "day": datetime.date(2025, 1, 2)}
    row["extra_info"] = {"index": 0, "hint": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rl.parquet")
    read.load(tmp_path / "rl.parquet", "prompts", map_row=lambda row: {"prompt": row["prompt"], "truth": {7}})
    assert read.data[0].record["row"] == row | {"truth": {7}}
    read.load([{"problem": "U", "solution": "S", "answer": 3}, {"prompt": row["prompt"], "label": "yes"}], "prompts")
    assert [item.record["is_conversational"] for item in read.data.take()] == [False, True]


def test_long_document_is_split_and_all_of_it_is_trained(read):
    rows = [{"text": "the cat sat on a mat " * 100}]
    (document,) = read.load(rows, max_len=10_000)
    chunks = read.load(rows, max_len=64)
    assert max(len(chunk.ids) for chunk in chunks) == 64
    actual = np.concatenate([chunk.ids[chunk.is_target] for chunk in chunks])
    assert actual.tolist() == document.ids[document.is_target].tolist()
    assert read.data.arrays["untruncated_lengths"].tolist() == [len(document.ids)]


def test_summary_reports_truncated_targets_and_escapes_column_names(read):
    read.load([{"prompt": "1", "completion": "2" * 9, "\x1b[2j": 1}], chat_template="none", max_len=6)
    summary = read.data.summary()
    assert "cuts 50.0% of the target tokens" in summary and "\x1b" not in summary


def test_run_files_in_a_data_directory_are_skipped(tmp_path):
    for directory in (tmp_path, tmp_path / "out"):
        directory.mkdir(exist_ok=True)
        for name in ("run.json", "config.json", "metrics.jsonl"):
            write_jsonl(directory / name, [{}])
    expected = [write_jsonl(tmp_path / "rows.jsonl", make_rows(1))]
    assert find_sources(str(tmp_path)).selected == find_sources(f"{tmp_path}/**/*.jsonl").selected == expected


def test_cache_key_covers_the_code_that_writes_the_cache(read, tmp_path):
    read.load(make_rows(2))
    writer = CacheWriter(read.load_chat(), "dialogues", 64, ())
    rows = iter_mapped_rows(find_sources(read.cfg.data), read.cfg)
    file_names = set()
    sys.setprofile(lambda frame, event, argument: file_names.add(frame.f_code.co_filename))
    try:
        writer.write(tmp_path, rows)
    finally:
        sys.setprofile(None)
    paths = {Path(name) for name in file_names if "site-packages" not in name and name != __file__}
    project_files = {path for path in paths if path.is_relative_to(ROOT)}
    assert len(project_files) > 5 and project_files <= set(get_source_files())


def get_hub_dataset_error(monkeypatch, datasets_error, hub_error=None):
    """Return the message when load_dataset raises `datasets_error`, and a direct Hub request raises `hub_error`."""
    monkeypatch.setattr(datasets, "load_dataset", Mock(side_effect=datasets_error))
    monkeypatch.setattr(HfApi, "dataset_info", Mock(side_effect=hub_error))
    with pytest.raises(UserError, match="owner/name@mian:tset") as error_info:
        find_sources("owner/name@mian:tset")
    return str(error_info.value)


# The exception types and texts are those of datasets 5.3.
@pytest.mark.parametrize(
    "error",
    [
        ValueError("BuilderConfig 'mian' not found. Available: ['main', 'socratic']"),
        ValueError("Config name is missing.\nPlease pick one among the available configs: ['main', 'socratic']"),
        ValueError("Unknown split \"tset\". Should be one of ['train', 'test']."),
        ValueError("Unrecognized instruction format: test[:x]"),
        RuntimeError("Dataset scripts are no longer supported, but found name.py"),
        DatasetNotFoundError("Dataset 'owner/name' doesn't exist on the Hub or cannot be accessed."),
        DatasetNotFoundError("Dataset 'owner/name' is a gated dataset on the Hub."),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
)
def test_hub_dataset_error_is_not_blamed_on_the_network(monkeypatch, error):
    message = get_hub_dataset_error(monkeypatch, error)
    assert str(error) in message
    assert "network" not in message


def test_hub_dataset_generation_error_includes_its_cause(monkeypatch):
    error = DatasetGenerationError("An error occurred while generating the dataset")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    assert "No space left on device" in get_hub_dataset_error(monkeypatch, error)


@pytest.mark.parametrize(
    "datasets_error, hub_error, expected",
    [
        (
            FileNotFoundError("Couldn't find 'owner/name' on the Hugging Face Hub either: LocalEntryNotFoundError"),
            HfHubHTTPError("503", response=Mock(status_code=503, reason_phrase="Service Unavailable", headers={})),
            "HTTP 503 Service Unavailable",
        ),
        (
            ConnectionError("Couldn't reach 'owner/name' on the Hub (OfflineModeIsEnabled)"),
            OfflineModeIsEnabled(),
            "HF_HUB_OFFLINE is set",
        ),
        (
            ConnectionError("Couldn't reach 'owner/name' on the Hub (LocalEntryNotFoundError)"),
            TimeoutError("timed out"),
            "timed out",
        ),
        (ConnectionError("Couldn't reach 'owner/name' on the Hub (ReadTimeout)"), None, "ReadTimeout"),
    ],
)
def test_hub_outage_is_reported_with_the_cause_that_datasets_discards(monkeypatch, datasets_error, hub_error, expected):
    assert expected in get_hub_dataset_error(monkeypatch, datasets_error, hub_error)
