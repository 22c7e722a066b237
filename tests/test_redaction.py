"""A secret reaches no file of a run, and no logging service."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

from run.redaction import redact_source, redact_value


@pytest.mark.parametrize(
    "source",
    [
        '_api_key = "hush"',
        '_é, API_KEY = "é", "hush"',
        'password: str = ("hu"\n    "sh")',
        '_secret = b"hush"',
        '_token = f"{1}hush"',
        'client.apiKey = "hush"',
        'Client(api_key="hush")',
        '_k = "hush"\nClient(api_key=_k)',
        'grader = {"headers": {"X-Api-Key": "hush"}}',
        'os.environ["HF_TOKEN"] = "hush"',
        'os.environ.setdefault("OPENAI_API_KEY", "hush")',
        '_key = os.environ.get("GRADER_KEY", "hush")',
        'def connect(url, token="hush", *, api_keys=["hush"]): pass',
        '_url = "https://me:hush@localhost/v1"',
        '_url = "http://localhost/v1?api_key=hushhushhush"',
        '_header = "Bearer hushhushhush"',
        "# sk-hushhushhushhushhushhush",
        '_key = "hush-is-long-enough"  # hush-is-long-enough',
    ],
)
def test_redact_source_hides_the_secret_and_leaves_valid_python(source):
    actual = redact_source(f"lr = 1e-5\n{source}\nepochs = 2\n")
    assert "hu" not in actual
    assert actual.startswith("lr = 1e-5\n")
    assert actual.endswith("\nepochs = 2\n")
    assert ast.parse(actual)


def test_redact_source_leaves_other_strings():
    source = (
        '_key = os.environ["GRADER_KEY"]\n_token = os.getenv("HF_TOKEN")\njudge_key_env = "GRADER_KEY"\n'
        'monkey = "banana"\nrows.sort(key=lambda row: row.get("score"))\njudge = "http://localhost:8000/v1"\n'
    )
    assert redact_source(source) == source


def test_redact_value_hides_secrets_at_any_depth_and_detects_a_change():
    def redact_with(secret):
        return redact_value({"grader": [{"url": "u", "auth": {"value": secret}, "max_tokens": 5}]})

    assert "hush" not in str(redact_with("hush"))
    assert redact_with("hush") == redact_value(redact_with("hush")) != redact_with("other")
    assert redact_with("") == {"grader": [{"url": "u", "auth": {"value": ""}, "max_tokens": 5}]}


def test_secrets_reach_no_file_of_the_run_or_of_wandb(train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    config = """import argparse
from configurator import setting
_api_key = "hush-literal"
GRADER_KEY = setting("", "the grader's key")
grader = setting({"api_key": "hush-nested", "options": argparse.Namespace(password="hush-object")}, "the grader")
"""
    output_directory, args = train.args(config, GRADER_KEY="hush-flag", wandb_project="p")
    subprocess.run([sys.executable, "train_sft.py", *args], cwd=ROOT, check=True)
    assert list(output_directory.glob("wandb/offline-run-*/*.wandb"))
    assert [path for path in output_directory.rglob("*") if path.is_file() and b"hush-" in path.read_bytes()] == []
