"""final/ and adapter/ as transformers and peft read them, and export.py."""

import json
import os
import shutil
import sys

import pytest
import torch
from helpers import (
    WORDS,
    Config,
    compute_hf_logps,
    load_model,
    make_model,
    make_pairs,
    make_tokenizer,
    read_metrics,
    write_jsonl,
)
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Gemma3Config,
)

import export
from data import prepare_dataset
from errors import UserError
from formats.chat import ChatRenderer
from formats.messages import make_message
from formats.template import CHATML
from pretrained.architecture import FAMILIES, get_text_config, make_explicit_config, read_architecture
from pretrained.tokenizer import load_tokenizer
from reward_model import load_reward_model


def make_base_model(directory, family="Llama", **settings):
    """A model that has no chat template, and does not stop at an end-of-turn token."""
    return make_model(directory, family, make_tokenizer(eos_token="<|endoftext|>", chat_template=None), **settings)


def compute_sft_loss(hf_model, tokenizer_directory, data, cache_directory):
    chat = ChatRenderer(load_tokenizer(str(tokenizer_directory)))
    rows = prepare_dataset(str(data), Config(cache_dir=str(cache_directory)), chat, "dialogues").take()
    sequences = [row.answers[0] for row in rows]
    target_count = sum(sequence.is_target.sum() for sequence in sequences)
    return -compute_hf_logps(hf_model.eval(), sequences).sum().item() / target_count


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family, tie_word_embeddings", [("Llama", True), ("Llama", False), ("Phi3", False)])
def test_final_and_adapter_equal_trained_model(train, pairs, tmp_path, family, tie_word_embeddings):
    base = make_base_model(tmp_path / "base", family, tie_word_embeddings=tie_word_embeddings)
    lora_run = train("sft", model=base, lora_rank=2, lora_targets="o_proj", eval_data=pairs, lr=1e-2)
    stacked_lora_run = train("sft", model=lora_run / "adapter", lora_rank=3, lora_alpha=5, eval_data=pairs, lr=1e-2)
    full_run = train("sft", model=base, eval_data=pairs)
    for out in (lora_run, stacked_lora_run, full_run):
        final, loading_info = AutoModelForCausalLM.from_pretrained(out / "final", output_loading_info=True)
        assert not any(loading_info.values())
        assert final.generation_config.eos_token_id == [0, 2]
        assert final.config.eos_token_id == [0, 2]
        assert AutoTokenizer.from_pretrained(out / "final").chat_template == CHATML
        models = [final]
        if out != full_run:
            models.append(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter"))
        expected_loss = read_metrics(out)[-1]["eval/loss"]
        for model in models:
            assert compute_sft_loss(model, out / "final", pairs, tmp_path) == pytest.approx(expected_loss, rel=1e-5)


def test_lora_learns_untrained_end_of_turn_token(train, tmp_path):
    base = make_base_model(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight.data[[1, 2, *range(340, 350)]] = 0
    model.save_pretrained(base)
    data = write_jsonl(tmp_path / "ok.jsonl", [{"question": word, "answer": "ok"} for word in WORDS[:4]])
    final = train("sft", model=base, data=data, lora_rank=4, lr=2e-2, epochs=40) / "final"

    tokenizer = AutoTokenizer.from_pretrained(final)
    inputs = tokenizer.apply_chat_template(
        [make_message("user", "cat")], add_generation_prompt=True, return_tensors="pt"
    )
    output_ids = AutoModelForCausalLM.from_pretrained(final).generate(**inputs, max_new_tokens=9)[0]
    assert tokenizer.decode(output_ids[inputs["input_ids"].shape[1] :]) == "ok<|im_end|>"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_reward_model_scores_as_in_transformers(train, tiny, pairs, lora_rank):
    out = train("reward", lora_rank=lora_rank, epochs=6, eval_data=pairs, lr=1e-2)
    metrics = read_metrics(out)[-1]
    assert metrics["eval/accuracy"] > 0.8
    model, loading_info = AutoModelForSequenceClassification.from_pretrained(out / "final", output_loading_info=True)
    assert not any(loading_info.values())

    dialogues = []
    for row in make_pairs(9):
        dialogues += [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]
    tokenizer = AutoTokenizer.from_pretrained(out / "final")
    inputs = tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")
    expected = model(**inputs).logits[:, 0]
    assert (expected[::2] - expected[1::2]).mean().item() == pytest.approx(metrics["eval/margin"], rel=1e-4)

    prompts = [dialogue[:-1] for dialogue in dialogues]
    completions = [dialogue[-1]["content"] for dialogue in dialogues]
    for name in ["final", "adapter"] if lora_rank else ["final"]:
        reward = load_reward_model(load_model(tiny)[0], str(out / name), is_raw=False)
        assert reward(prompts, completions, [{}] * len(prompts)) == pytest.approx(expected.tolist(), abs=1e-4)
    if lora_rank:
        pad_id = model.config.pad_token_id
        base = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1, pad_token_id=pad_id)
        actual = PeftModel.from_pretrained(base, out / "adapter").eval()(**inputs).logits[:, 0]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_exported_config_states_implicit_fields_of_gemma3_4b():
    text_config = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    }
    expected = Gemma3Config(text_config=dict(text_config)).text_config
    actual = make_explicit_config(get_text_config({"model_type": "gemma3", "text_config": text_config}))
    for name in [
        "vocab_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "max_position_embeddings",
        "query_pre_attn_scalar",
        "rms_norm_eps",
        "hidden_activation",
        "tie_word_embeddings",
        "layer_types",
    ]:
        assert actual[name] == getattr(expected, name), name
    assert actual["rope_theta"] == expected.rope_parameters["full_attention"]["rope_theta"]
    assert actual["rope_local_base_freq"] == expected.rope_parameters["sliding_attention"]["rope_theta"]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_explicit_config_describes_same_model(model_type):
    shape = dict(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=7, num_attention_heads=8)
    config = {"model_type": model_type, "num_key_value_heads": 4, **shape}
    explicit = make_explicit_config(config)
    assert read_architecture(explicit) == read_architecture(config)

    actual = AutoConfig.for_model(**explicit).to_dict()
    expected = AutoConfig.for_model(**config).to_dict()
    expected["architectures"] = explicit["architectures"]
    assert {name: actual[name] for name in expected} == expected


def test_exported_config_has_resolved_head_dimensions(train, tmp_path):
    directory = make_model(tmp_path / "model", num_key_value_heads=4)
    config = json.loads((directory / "config.json").read_text())
    del config["head_dim"], config["num_key_value_heads"]
    (directory / "config.json").write_text(json.dumps(config))
    export.export_model(directory, tmp_path / "exported")
    exported = json.loads((tmp_path / "exported/final/config.json").read_text())
    assert (exported["head_dim"], exported["num_key_value_heads"], exported["eos_token_id"]) == (8, 4, 2)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_checkpoint_exports_as_run_that_ended_there(train, tmp_path, monkeypatch, lora_rank):
    longer_run = train("dpo", lora_rank=lora_rank, save_every=1)
    shorter_run = train("dpo", lora_rank=lora_rank, max_steps=2)
    checkpoint = longer_run / "checkpoints/step_000002"
    monkeypatch.setattr(sys, "argv", ["export.py", str(checkpoint), str(tmp_path / "exported")])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    export.main()
    assert read_files(tmp_path / "exported/final") == read_files(shorter_run / "final")


def test_same_command_finishes_export_killed_at_any_rename(train, tmp_path, monkeypatch):
    checkpoint = train("sft", lora_rank=2, max_steps=1, show_samples=0) / "checkpoints/step_000001"
    output_directory = tmp_path / "exported"
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("the user's")
    snapshots = []

    def snapshot_before(operation):
        """A copy of the directory is what a kill would leave, since no cleanup has run on it."""

        def wrapper(*args, **options):
            snapshots.append(shutil.copytree(output_directory, tmp_path / f"killed{len(snapshots)}"))
            return operation(*args, **options)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", snapshot_before(os.rename))
        patch.setattr(os, "replace", snapshot_before(os.replace))
        export.export_model(checkpoint, output_directory)
    expected = read_files(output_directory)
    assert any((path / "adapter").exists() and not (path / "final").exists() for path in snapshots)

    for directory in [*snapshots, output_directory]:
        export.export_model(checkpoint, directory)
        assert read_files(directory) == expected


def test_export_does_not_replace_another_model(train, tiny, tmp_path):
    out = train("sft", lora_rank=2, max_steps=1, show_samples=0)
    export.export_model(tiny, tmp_path / "other_export")
    shutil.copytree(out / "adapter", tmp_path / "other_adapter/adapter")
    for directory in (out, tmp_path / "other_export", tmp_path / "other_adapter"):
        expected = read_files(directory)
        with pytest.raises(UserError, match="already holds"):
            export.export_model(out / "checkpoints/step_000001", directory)
        assert read_files(directory) == expected
