"""Fixtures for every test module: a tiny random model, a small data file, and a runner for the training scripts."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    # Run Triton kernels in its interpreter. Triton reads this when it is imported, which the imports below cause.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # for the mock Hub, whatever the environment has set

import transformers
from helpers import Trainer, make_model, make_pairs, write_jsonl
from ranks import PLOT_FUNCTION

GPU_TEST_FILES = ("test_gpu.py", "test_decode_kernel.py")

transformers.utils.logging.disable_progress_bar()
# Two tests run at once, and more threads do not speed up models this small.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def hide_gpus(request, monkeypatch):
    if request.path.name not in GPU_TEST_FILES:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def disable_plots(request, monkeypatch):
    """Only a test with "curves" in its name, or a script in a subprocess, draws curves.png."""
    if "curves" not in request.node.name:
        monkeypatch.setattr(PLOT_FUNCTION, lambda *args, **kwargs: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model directory. Its config sets dropout, which training must ignore."""
    return make_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True, attention_dropout=0.5)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A JSONL file of nine preference pairs."""
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", make_pairs(9))


@pytest.fixture
def train(tmp_path, tiny, pairs):
    """`train("dpo", config_text, **settings)` runs a script on `tiny` and `pairs`, and returns its output directory."""
    return Trainer(tmp_path, tiny, pairs)
