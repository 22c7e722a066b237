"""The model of every family, against transformers and peft."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import QWEN3_5, compute_hf_logps, compute_logps, load_model, make_model, make_random_sequences
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config

from batch import Batch
from errors import UserError
from inference.engine import sample
from inference.sequence import Request
from model import to_hf_key
from ops import logprobs
from packing import Row, Tokens
from pretrained import architecture, writer
from pretrained.architecture import read_architecture, read_rope, write_rope
from rope import compute_inv_freq

EOS_ID = 2
LLAMA3 = dict(
    rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
)
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.0, 2.0, 4.0, 8.0])
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
FAMILIES = {
    "llama2": (
        "Llama",
        dict(
            num_key_value_heads=4, attention_bias=True, mlp_bias=True, rope_scaling=dict(rope_type="linear", factor=2.0)
        ),
    ),
    "llama3.1": ("Llama", dict(rope_scaling=LLAMA3 | {"original_max_position_embeddings": 64}, rope_theta=500000.0)),
    "llama3.2": (
        "Llama",
        dict(rope_scaling=LLAMA3, max_position_embeddings=131072, tie_word_embeddings=True, head_dim=16),
    ),
    "mistral": ("Mistral", dict(sliding_window=20)),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", dict(head_dim=16)),
    "qwen3_5": ("Qwen3_5Text", QWEN3_5 | dict(initializer_range=0.1)),
    "phi3": (
        "Phi3",
        dict(
            rope_scaling=LONGROPE, original_max_position_embeddings=100, max_position_embeddings=400, sliding_window=70
        ),
    ),
    "gemma": ("Gemma", dict(head_dim=16, num_key_value_heads=1)),
    "gemma3": (
        "Gemma3Text",
        dict(
            head_dim=16,
            num_hidden_layers=3,
            sliding_window=12,
            sliding_window_pattern=2,
            query_pre_attn_scalar=24,
            rope_scaling=dict(rope_type="linear", factor=8.0),
            rope_local_base_freq=100.0,
        ),
    ),
    "smollm3": ("SmolLM3", dict(num_hidden_layers=3, no_rope_layer_interval=2)),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", dict(num_hidden_layers=4, sliding_window=12, rope_scaling=YARN, max_position_embeddings=256)),
    "phi4_mini": (
        "Phi3",
        dict(
            hidden_size=64,
            partial_rotary_factor=0.5,
            tie_word_embeddings=True,
            rope_scaling=LONGROPE,
            original_max_position_embeddings=100,
            max_position_embeddings=400,
        ),
    ),
    "yarn": ("Qwen3", dict(head_dim=32, rope_scaling=YARN | dict(beta_fast=4.0), max_position_embeddings=256)),
}


def make_family_model(directory, name):
    prefix, settings = FAMILIES[name]
    return make_model(directory, prefix, **settings)


def assert_greedy_tokens_equal(cfg, model, hf_model, prompts):
    completions = sample(cfg, model, [Request(prompt, ()) for prompt in prompts], [EOS_ID])
    for prompt, actual in zip(prompts, completions, strict=True):
        input_ids = torch.tensor(prompt[None], dtype=torch.long)
        options = dict(do_sample=False, max_new_tokens=cfg.max_new_tokens, eos_token_id=EOS_ID)
        expected = hf_model.generate(input_ids=input_ids, **options)[0, len(prompt) :]
        assert actual.tolist() == expected.tolist()


def assert_equals_transformers(directory):
    """Log-probs, gradients, logits and greedy tokens. Returns the log-probs."""
    cfg, model = load_model(directory, temperature=0.0, max_new_tokens=30)
    hf_model, loading_info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    sequences = make_random_sequences(0)
    actual = compute_logps(model, sequences)
    expected = compute_hf_logps(hf_model, sequences)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)

    coefficients = torch.linspace(-1, 1, len(sequences))
    (actual @ coefficients + expected @ coefficients).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, hf_model.get_parameter(to_hf_key(name)).grad, rtol=1e-3, atol=1e-3)

    ids = sequences[0].ids
    batch = Batch([Row(0, [Tokens(ids, np.arange(len(ids)) > 0)])], model.device)
    actual_logits = batch.run(model, lambda hidden, weight: hidden @ weight.T)
    expected_logits = hf_model(torch.tensor(ids[None], dtype=torch.long)).logits[0, :-1]
    torch.testing.assert_close(actual_logits, expected_logits, rtol=1e-4, atol=1e-4)

    assert_greedy_tokens_equal(cfg, model, hf_model, [sequences[0].ids[:5], sequences[1].ids[:40]])
    return expected.detach()


def assert_lora_equals_peft(base_directory, output_directory):
    """A trained adapter's log-probs, gradients and greedy tokens, and the log-probs of its merged model."""
    cfg, model = load_model(base_directory, lora_rank=2, lora_alpha=2.0, temperature=0.0, max_new_tokens=20)
    hf_base = AutoModelForCausalLM.from_pretrained(base_directory)
    peft_model = PeftModel.from_pretrained(hf_base, output_directory / "adapter", is_trainable=True)
    peft_parameters = {}
    for name, parameter in peft_model.named_parameters():
        if parameter.requires_grad:
            peft_parameters[re.sub(r".*?(layers.*)(lora_.).*", r"\1adapter.\2", name)] = parameter
    assert peft_parameters.keys() == model.get_trainable_parameters().keys()
    assert all(parameter.any() for parameter in peft_parameters.values())
    model.load_state_dict(peft_parameters, strict=False)

    sequences = make_random_sequences(1)
    actual = compute_logps(model, sequences)
    expected = compute_hf_logps(peft_model, sequences)
    merged = compute_hf_logps(AutoModelForCausalLM.from_pretrained(output_directory / "final"), sequences)
    torch.testing.assert_close([actual, merged], [expected, expected], rtol=1e-5, atol=1e-3)

    (actual.mean() + expected.mean()).backward()
    for name, parameter in peft_parameters.items():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad, rtol=1e-3, atol=1e-3)
    assert_greedy_tokens_equal(cfg, model, peft_model, [sequences[0].ids[:9]])


@pytest.mark.parametrize("name", FAMILIES)
def test_family_equals_transformers_before_and_after_export(name, train, tmp_path, monkeypatch):
    monkeypatch.setitem(logprobs.MAX_LOGITS_PER_CHUNK, "cpu", 1)
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    directory = make_family_model(tmp_path / "model", name)
    initial_logps = assert_equals_transformers(directory)

    unchanged = AutoModelForCausalLM.from_pretrained(train("sft", model=directory, lr=0, max_steps=1) / "final")
    torch.testing.assert_close(compute_hf_logps(unchanged, make_random_sequences(0)), initial_logps)

    trained_directory = train("sft", model=directory, lr=1e-3, max_steps=1) / "final"
    assert (trained_directory / "model.safetensors.index.json").exists()
    assert not torch.allclose(assert_equals_transformers(trained_directory), initial_logps)
    assert_lora_equals_peft(directory, train("sft", model=directory, lora_rank=2, lr=1e-2, max_steps=2, show_samples=0))


def test_multimodal_gemma_3_trains_its_language_model(train, tmp_path):
    text_directory = make_family_model(tmp_path / "text", "gemma3")
    config = Gemma3Config(
        text_config=AutoConfig.from_pretrained(text_directory).to_dict(),
        vision_config=dict(
            hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32
        ),
        mm_tokens_per_image=4,
    )
    directory = shutil.copytree(text_directory, tmp_path / "multimodal")
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    assert_lora_equals_peft(directory, train("sft", model=directory, lora_rank=2, lr=1e-2, max_steps=2, show_samples=0))
    assert_equals_transformers(train("sft", model=directory, max_steps=1, show_samples=0) / "final")


def test_family_is_defined_by_its_table_entry_alone(tmp_path, monkeypatch):
    config = json.loads((make_model(tmp_path, "Gemma") / "config.json").read_text())
    monkeypatch.setitem(architecture.FAMILIES, "mine", architecture.FAMILIES["gemma"])
    assert read_architecture(config | {"model_type": "mine"}) == read_architecture(config)


def test_sequence_does_not_affect_the_others_in_its_batch(tiny):
    _, model = load_model(tiny)
    sequences = make_random_sequences(1)
    with_another_first = [make_random_sequences(2)[0], *sequences[1:]]
    torch.testing.assert_close(compute_logps(model, sequences)[1:], compute_logps(model, with_another_first)[1:])


@torch.no_grad()
def test_bfloat16_is_as_close_to_fp32_as_autocast(tiny):
    sequences = make_random_sequences(3, n=60)
    hf_model = AutoModelForCausalLM.from_pretrained(tiny)
    _, model = load_model(tiny, dtype="bfloat16")
    expected = compute_hf_logps(hf_model, sequences)
    actual = compute_logps(model, sequences)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = compute_hf_logps(hf_model, sequences)
    assert actual.dtype == torch.float32
    assert (actual - expected).abs().mean() < 1.5 * (autocast - expected).abs().mean()


def test_rope_frequencies_are_not_rounded_to_the_compute_dtype(tiny):
    _, model = load_model(tiny, dtype="bfloat16", lora_rank=2)
    assert model.inv_freq[0].tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


@pytest.mark.parametrize(
    "rope_fields", [{"rope_theta": 5e5, "rope_scaling": LLAMA3}, {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}]
)
def test_both_rope_config_layouts_are_read_and_written(tiny, tmp_path, rope_fields):
    config = json.loads((tiny / "config.json").read_text())
    config |= {"rope_parameters": None, "max_position_embeddings": 131072} | rope_fields
    assert compute_inv_freq(read_rope(config), 8)[0, -1].item() == pytest.approx(1.662e-6, rel=1e-3)
    written = write_rope(config)
    assert written["rope_theta"] == 5e5
    assert written["rope_scaling"] == LLAMA3
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == LLAMA3 | {"rope_theta": 5e5}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "relu"}, "relu"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
    ],
)
def test_unsupported_config_is_refused_by_name(tiny, change, message):
    with pytest.raises(UserError, match=message):
        read_architecture(json.loads((tiny / "config.json").read_text()) | change)


def test_weight_files_must_match_the_config(tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    weights_path = directory / "model.safetensors"
    tensors = load_file(tiny / "model.safetensors")
    embeddings = tensors["model.embed_tokens.weight"]
    norm_key = "model.norm.weight"

    save_file(tensors | {"lm_head.weight": embeddings.clone()}, weights_path)
    _, model = load_model(directory)
    root_names = [name for name, _ in model.named_parameters() if "layers" not in name]
    assert root_names == ["embed_tokens.weight", "norm.weight"]

    for invalid_tensors, message in [
        (tensors | {"lm_head.weight": embeddings + 1}, "tie_word_embeddings"),
        (tensors | {"model.extra": torch.ones(1)}, "model.extra"),
        (tensors | {norm_key: torch.ones(3)}, norm_key),
        (tensors | {norm_key: torch.ones(32, dtype=torch.int8)}, "quanti[sz]ed"),
        ({key: tensor for key, tensor in tensors.items() if key != norm_key}, norm_key),
    ]:
        save_file(invalid_tensors, weights_path)
        with pytest.raises(UserError, match=message):
            load_model(directory)

    weights_path.rename(directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="pytorch_model.bin"):
        load_model(directory)
    (directory / "pytorch_model.bin").unlink()
    _, random_model = load_model(directory)
    assert random_model.embed_tokens.weight.std().item() == pytest.approx(0.2, rel=0.05)
