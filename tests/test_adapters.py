"""Loading PEFT's adapters, and keeping an adapter with the base model that it was trained on."""

import json
import shutil

import pytest
import torch
from helpers import (
    SCRIPTS,
    compute_hf_logps,
    compute_logps,
    load_model,
    make_model,
    make_random_sequences,
    make_tokenizer,
)
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from errors import UserError
from pretrained.tokenizer import load_tokenizer
from run import Run

TOLERANCE = dict(rtol=1e-5, atol=1e-3)


def load_resized_model(directory, vocab_size):
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.resize_token_embeddings(vocab_size)
    return model


def make_peft_adapter(base_directory, adapter_directory, vocab_size=350, **lora_settings):
    config = LoraConfig(**({"r": 2, "target_modules": ["q_proj"]} | lora_settings))
    model = get_peft_model(load_resized_model(base_directory, vocab_size), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(adapter_directory)
    return model


@pytest.mark.parametrize("tie_word_embeddings", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        dict(use_rslora=True, init_lora_weights="gaussian", layers_to_transform=[1], lora_dropout=0.1),
        dict(modules_to_save=["lm_head"]),
        dict(modules_to_save=["embed_tokens"]),
        dict(modules_to_save=["embed_tokens", "lm_head"], vocab_size=352),
        dict(vocab_size=352),
        dict(target_modules=["q_proj", "lm_head"]),
        dict(bias="all"),
    ],
    ids=str,
)
def test_peft_adapter_loads_and_trains_further(train, tmp_path, tie_word_embeddings, settings):
    base = make_model(tmp_path / "base", "Qwen2", tie_word_embeddings=tie_word_embeddings)
    sequences = make_random_sequences(0)
    peft_model = make_peft_adapter(base, tmp_path / "adapter", **settings)
    actual = compute_logps(load_model(tmp_path / "adapter")[1], sequences)
    torch.testing.assert_close(actual, compute_hf_logps(peft_model, sequences), **TOLERANCE)

    out = train("sft", model=tmp_path / "adapter", lora_rank=2, max_steps=1, show_samples=0)
    merged_model = AutoModelForCausalLM.from_pretrained(out / "final")
    adapted_model = PeftModel.from_pretrained(
        load_resized_model(base, settings.get("vocab_size", 350)), out / "adapter"
    )
    torch.testing.assert_close(
        compute_hf_logps(merged_model, sequences), compute_hf_logps(adapted_model, sequences), **TOLERANCE
    )


@pytest.mark.parametrize("name, value", [("init_lora_weights", "olora"), ("use_dora", True), ("lora_bias", True)])
def test_unsupported_adapter_setting_is_named(tiny, tmp_path, name, value):
    make_peft_adapter(tiny, tmp_path, **{name: value})
    with pytest.raises(UserError, match=name):
        load_model(tmp_path)


def test_adapter_with_tokenizer_keeps_stop_ids_of_its_base(tmp_path):
    make_peft_adapter(make_model(tmp_path / "base", eos_token_id=[2, 7]), tmp_path / "adapter")
    make_tokenizer().save_pretrained(tmp_path / "adapter")
    assert load_tokenizer(str(tmp_path / "adapter")).eos_ids == [2, 7]


def test_adapter_is_not_merged_into_base_replaced_during_run(train, tmp_path, monkeypatch):
    base = make_model(tmp_path / "base")
    out, args = train.args(model=base, lora_rank=2)
    original_finish = Run.finish

    def replace_base_then_finish(run):
        make_model(base, seed=1)
        return original_finish(run)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed during this run"):
        patch.setattr(Run, "finish", replace_base_then_finish)
        SCRIPTS["sft"].main(args)
    assert not (out / "final").exists()
    make_model(base)
    assert SCRIPTS["sft"].main(args).metrics["step"] == 3


def test_adapter_rejects_base_from_extended_run(train, tmp_path):
    base = train("sft", show_samples=0) / "final"
    adapter = train("sft", model=base, lora_rank=2, max_steps=1, show_samples=0) / "adapter"
    sequences = make_random_sequences(0)
    expected = compute_logps(load_model(adapter)[1], sequences)
    original_base = shutil.copytree(base, tmp_path / "original", copy_function=shutil.copy)  # with new timestamps

    train("sft", out_dir=base.parent, epochs=2, resume=True, show_samples=0)
    with pytest.raises(UserError, match="has changed since the adapter .* was trained on it"):
        load_model(adapter)

    config_path = adapter / "adapter_config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"base_model_name_or_path": str(original_base)}))
    assert torch.equal(compute_logps(load_model(adapter)[1], sequences), expected)

    config = json.loads((original_base / "config.json").read_text())
    (original_base / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5}))
    with pytest.raises(UserError, match="has changed since the adapter"):
        load_model(adapter)
