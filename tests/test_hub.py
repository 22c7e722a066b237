"""Hub revisions and Hub failures, against a mock Hub on loopback."""

import errno
import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from helpers import ROOT, compute_logps, load_model, make_model, make_random_sequences
from huggingface_hub import constants

from errors import UserError
from pretrained import hub
from pretrained.weights import PretrainedWeights

REPO_ID = "org/model"
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = urlsplit(self.path).path
        if server.failure and server.failing_path in path:
            self.fail_request(server.failure)
            return
        if REPO_ID not in path:
            self.respond(404, headers={"X-Error-Code": "RepoNotFound"})
            return

        # /api/models/REPO[/revision/REVISION], /api/models/REPO/tree/REVISION or /REPO/resolve/REVISION/FILE
        parts = path.partition(REPO_ID)[2].split("/")[1:] or ["revision", "main"]
        commit = server.refs.get(parts[1], parts[1])
        if commit not in server.commits:
            self.respond(404, headers={"X-Error-Code": "RevisionNotFound"})
            return
        files = server.commits[commit]
        if parts[0] == "revision":
            self.respond(200, json.dumps({"id": REPO_ID, "sha": commit}).encode())
        elif parts[0] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            self.respond(200, json.dumps(entries).encode())
        else:
            content = files[parts[2]]
            self.respond(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def fail_request(self, failure):
        if failure == "hang":
            self.server.is_stopping.wait(30)
        elif failure == "gated":
            self.respond(403, headers={"X-Error-Code": "GatedRepo"})
        elif failure != "drop":
            self.respond(failure)

    def respond(self, status, body=b"", headers=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.commits = {}  # commit -> file name -> content
        self.refs = {}
        self.failure = None  # an HTTP status, "gated", "drop" or "hang"
        self.failing_path = ""  # only requests whose path contains this fail
        self.is_stopping = threading.Event()

    def push(self, commit, directory):
        self.commits[commit] = {path.name: path.read_bytes() for path in directory.iterdir()}
        self.refs["main"] = commit


def reset_process_state():
    hub.download_snapshot.cache_clear()
    hub.pin_commits({})
    huggingface_hub.close_session()


@pytest.fixture
def mock_hub(tiny, tmp_path, monkeypatch):
    with MockHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's backoff between retries
        server.push(FIRST_COMMIT, tiny)
        server.commits[FIRST_COMMIT]["vocab.json"] = b"{}"
        reset_process_state()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_stopping.set()
        server.shutdown()
    reset_process_state()


def get_error_message(name=REPO_ID):
    with pytest.raises(UserError) as raised:
        PretrainedWeights(name)
    message = str(raised.value)
    assert name in message
    assert "\n" not in message
    return message


def test_revision_selects_commit(mock_hub, tiny, tmp_path):
    second_model = make_model(tmp_path / "second", seed=1)
    mock_hub.refs["v1"] = FIRST_COMMIT
    mock_hub.push(SECOND_COMMIT, second_model)
    for name, expected_model in [(REPO_ID, second_model), (f"{REPO_ID}@v1", tiny), (f"{REPO_ID}@{FIRST_COMMIT}", tiny)]:
        assert PretrainedWeights(name).digest == PretrainedWeights(str(expected_model)).digest
    assert hub.pin_revision(f"{REPO_ID}@v1") == f"{REPO_ID}@{FIRST_COMMIT}"
    assert "not this revision" in get_error_message(f"{REPO_ID}@v2")


def test_download_works_in_process_that_has_not_imported_transformers(mock_hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    code = f"from pretrained.hub import pin_revision; print(pin_revision({REPO_ID!r}))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.stdout == f"{REPO_ID}@{FIRST_COMMIT}\n", result.stderr


def test_pinned_commit_survives_push(mock_hub, tmp_path):
    expected_digest = PretrainedWeights(REPO_ID).digest
    commits = hub.get_resolved_commits()
    assert commits == {REPO_ID: FIRST_COMMIT}

    mock_hub.push(SECOND_COMMIT, make_model(tmp_path / "second", seed=1))
    reset_process_state()
    assert PretrainedWeights(REPO_ID).digest != expected_digest
    hub.pin_commits(commits)
    assert PretrainedWeights(REPO_ID).digest == expected_digest


def test_adapter_keeps_commit_of_its_base(mock_hub, train, tmp_path):
    out = train("sft", model=REPO_ID, lora_rank=2, max_steps=1, show_samples=0)
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (REPO_ID, FIRST_COMMIT)

    mock_hub.push(SECOND_COMMIT, make_model(tmp_path / "second", seed=1))
    reset_process_state()
    sequences = make_random_sequences(0)
    actual = compute_logps(load_model(out / "adapter")[1], sequences)
    expected = compute_logps(load_model(out / "final")[1], sequences)
    torch.testing.assert_close(actual, expected)


def test_local_directory_may_contain_at_sign(tmp_path):
    directory = tmp_path / "model@1"
    directory.mkdir()
    assert hub.split_revision(str(directory)) == (str(directory), None)
    assert hub.resolve_model_directory(str(directory), with_weights=True) == directory


@pytest.mark.parametrize(
    "failure, failing_path, expected_cause",
    [
        ("gated", "", "is gated. Accept its licence"),
        (429, "", "HTTP 429"),
        (429, "model.safetensors", "HTTP 429"),
        (503, "", "HTTP 503"),
        ("drop", "", "disconnected"),
        ("drop", "model.safetensors", "disconnected"),
    ],
)
def test_hub_failure_is_named(mock_hub, failure, failing_path, expected_cause):
    mock_hub.failure = failure
    mock_hub.failing_path = failing_path
    message = get_error_message()
    assert expected_cause in message
    assert "spelling" not in message


def test_unknown_model_suggests_checking_spelling(mock_hub):
    assert "Check its spelling" in get_error_message("org/typo")


def test_refused_connection_is_named(mock_hub):
    mock_hub.shutdown()
    mock_hub.server_close()
    assert "Check the network" in get_error_message()


@pytest.mark.parametrize("failing_path", ["", "/tree/"])
def test_unresponsive_hub_times_out(mock_hub, monkeypatch, failing_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    mock_hub.failure = "hang"
    mock_hub.failing_path = failing_path
    start = time.monotonic()
    assert "Timeout" in get_error_message()
    assert time.monotonic() - start < 20


def test_full_disk_is_named(mock_hub, monkeypatch):
    def raise_disk_full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", raise_disk_full)
    message = get_error_message()
    assert "No space left on device" in message
    assert "spelling" not in message


@pytest.mark.parametrize("has_file_list", [True, False])
def test_uncached_weights_offline_are_named(mock_hub, monkeypatch, has_file_list):
    snapshot = hub.resolve_model_directory(REPO_ID, with_weights=False)
    if not has_file_list:  # as in a cache that transformers filled
        (snapshot.parents[1] / "trees" / f"{FIRST_COMMIT}.json").unlink()
    reset_process_state()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in get_error_message()


def test_repository_without_safetensors_is_named(mock_hub):
    del mock_hub.commits[FIRST_COMMIT]["model.safetensors"]
    assert "has no safetensors weights" in get_error_message()


def test_cached_model_loads_without_hub_unless_required_file_is_missing(mock_hub):
    snapshot = hub.resolve_model_directory(REPO_ID, with_weights=True)
    mock_hub.failure = 503
    (snapshot / "vocab.json").unlink()
    reset_process_state()
    assert hub.resolve_model_directory(REPO_ID, with_weights=True) == snapshot

    (snapshot / "chat_template.jinja").unlink()
    reset_process_state()
    assert "HTTP 503" in get_error_message()
