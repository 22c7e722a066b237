"""torch.compile builds a few graphs, once, for every batch."""

import pytest
import torch
from helpers import compute_logps, load_model, make_model, make_random_sequences
from transformers import AutoModelForCausalLM

import model as model_module
from ops import compile as compile_module
from shard import compile_model


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo has captured. They run eagerly."""
    captured = []

    def backend(graph, example_inputs):
        captured.append(graph)
        return graph.forward

    monkeypatch.setattr(compile_module, "BACKEND", backend)
    compile_module.maybe_compile.cache_clear()
    torch.compiler.reset()
    yield captured
    compile_module.maybe_compile.cache_clear()
    torch.compiler.reset()


def test_blocks_compile_once_for_all_batches(tmp_path, graphs):
    directory = make_model(tmp_path, "Qwen3", head_dim=16)
    AutoModelForCausalLM.from_pretrained(directory).bfloat16().save_pretrained(directory)
    _, model = load_model(directory, lora_rank=2, dtype="bfloat16")
    batches = [make_random_sequences(seed) for seed in range(6)]
    expected = [compute_logps(model, sequences) for sequences in batches]

    compile_model(model)
    actual = [compute_logps(model, batches[0])]
    with torch.compiler.set_stance("fail_on_recompile"):
        actual += [compute_logps(model, sequences) for sequences in batches[1:]]
    torch.testing.assert_close(actual, expected)
    # The norm, QKV, the output projection and the rest, with and without a gradient for their input. And the head.
    assert 4 < len(graphs) <= 9
    assert all(any(operation in graph.code for graph in graphs) for operation in ("rms_norm", "roll", "silu"))


def test_graph_break_is_an_error_and_not_an_eager_fallback(tiny, graphs, monkeypatch):
    monkeypatch.setattr(model_module.MLP, "forward", lambda self, x: print("not traceable") or x)
    _, model = load_model(tiny, compile=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
        compute_logps(model, make_random_sequences(0))
