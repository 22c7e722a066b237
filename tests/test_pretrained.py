"""Loading models that other programs wrote: Meta's format, reward models and unsupported architectures."""

import base64
import json
import shutil

import pytest
import torch
from helpers import (
    PROMPT,
    WORDS,
    Config,
    compute_hf_logps,
    compute_logps,
    load_model,
    make_model,
    make_tokenizer,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from data import prepare_dataset
from errors import UserError
from formats.chat import ChatRenderer
from formats.messages import make_message
from pretrained.tokenizer import load_tokenizer
from reward_model import load_reward_model

META_MODULE_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "self_attn": "attention",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
}
META_ROTARY_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # for head_dim = 8


def write_meta_weights(directory, hf_model, shard_count):
    state_dicts = [{} for _ in range(shard_count)]
    for key, weight in hf_model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:
            weight = weight.unflatten(0, (-1, 8))[:, META_ROTARY_ORDER].flatten(0, 1)
        if weight.ndim == 1:
            shards = [weight] * shard_count
        elif "o_proj" in key or "down_proj" in key:
            shards = weight.chunk(shard_count, dim=1)
        else:
            shards = weight.chunk(shard_count, dim=0)
        for hf_name, meta_name in META_MODULE_NAMES.items():
            key = key.replace(hf_name, meta_name)
        for state_dict, shard in zip(state_dicts, shards, strict=True):
            state_dict[key] = shard.clone()
    for i, state_dict in enumerate(state_dicts):
        torch.save(state_dict, directory / f"consolidated.0{i}.pth")
    params = dict(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, norm_eps=1e-5, rope_theta=5e5)
    (directory / "params.json").write_text(json.dumps(params))


def write_tiktoken_file(path):
    tokens = [bytes([byte]) for byte in range(256)]
    for length in range(2, 6):
        tokens += [f" {word}".encode()[:length] for word in WORDS]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(dict.fromkeys(tokens))]
    path.write_text("".join(lines))


@pytest.mark.parametrize("shard_count", [1, 2])
def test_meta_format_equals_hugging_face_format(train, tmp_path, shard_count):
    hf_directory = make_model(tmp_path / "hf", vocab_size=600, rope_theta=5e5, rms_norm_eps=1e-5)
    hf_model = AutoModelForCausalLM.from_pretrained(hf_directory)
    meta_directory = tmp_path / "meta"
    meta_directory.mkdir()
    write_meta_weights(meta_directory, hf_model, shard_count)
    write_tiktoken_file(meta_directory / "tokenizer.model")
    final = train("sft", model=meta_directory, lr=0) / "final"

    dialogue = [make_message("user", "why is the 猫 12345 green?"), make_message("assistant", "so")]
    data = write_jsonl(tmp_path / "one.jsonl", [{"messages": dialogue}])
    chat = ChatRenderer(load_tokenizer(str(meta_directory)))
    sequences = prepare_dataset(str(data), Config(cache_dir=str(tmp_path)), chat, "dialogues")[0].answers
    expected_ids = AutoTokenizer.from_pretrained(final).apply_chat_template(dialogue, return_dict=False)
    assert sequences[0].ids.tolist() == expected_ids

    expected_logps = compute_hf_logps(hf_model, sequences)
    torch.testing.assert_close(compute_logps(load_model(meta_directory)[1], sequences), expected_logps)
    torch.testing.assert_close(compute_hf_logps(AutoModelForCausalLM.from_pretrained(final), sequences), expected_logps)


def test_reward_model_that_pads_with_eos_scores_as_in_transformers(tiny, tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = make_tokenizer(("<s>", "</s>"), chat_template=template)
    hf_model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1, pad_token_id=1)
    hf_model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    completions = ["no", "the cat sat", "blue sky"]
    dialogues = [[*PROMPT, make_message("assistant", completion)] for completion in completions]
    expected = hf_model(**tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")).logits[:, 0]

    reward = load_reward_model(load_model(tiny)[0], str(tmp_path), is_raw=False)
    assert reward([PROMPT] * 3, completions, [{}] * 3) == pytest.approx(expected.tolist(), abs=1e-5)


def test_unsupported_model_is_rejected_before_data_is_read(train, tiny, tmp_path):
    directory = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((tiny / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    with pytest.raises(UserError, match="mamba"):
        train("sft", model=directory)
    assert not (tmp_path / "cache").exists()
