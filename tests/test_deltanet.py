"""Qwen3.5 against transformers and peft: Gated DeltaNet on a prefix tree, its published layout, and every script."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    IN_ORDER,
    QWEN3_5,
    REWARD,
    Config,
    assert_same_run,
    compute_hf_logps,
    compute_logps,
    copy_interrupted_run,
    load_model,
    make_hybrid_model,
    make_pairs,
    make_random_sequences,
    make_tokenizer,
    read_metrics,
    run_plain_loop,
    write_jsonl,
)
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import eval as eval_script
from batch import Batch, answer_scores
from errors import UserError
from model import to_hf_key
from ops.delta_plan import MAX_COST_RATIO, plan_chunks
from ops.delta_rule import DeltaNetShape, make_tree_delta_rule
from packing import Row, Tokens, build_tree
from pretrained.architecture import get_text_config, read_architecture
from pretrained.tokenizer import load_tokenizer
from reward_model import load_reward_model
from run.memory_estimate import estimate_deltanet_bytes

DECAY_RATES = {"weak": 0.01, "strong": 30.0}
RECORD_GRADIENTS = """
import engine, torch
from ops.dtensor import gather_full_tensor

def _record(model, rows, metrics):
    gradients = {{name: gather_full_tensor(p.grad, torch.float32) for name, p in model.named_parameters()}}
    torch.save((gradients, metrics["loss"], [row.answers[0] for row in rows]), "{path}" + str(engine.get_rank()))

engine.check_finite = _record
"""


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_hybrid_model(tmp_path_factory.mktemp("hybrid"), hidden_size=64, intermediate_size=64)


def assert_gradients_equal(gradients, hf_model):
    assert {to_hf_key(name) for name in gradients} == dict(hf_model.named_parameters()).keys()
    for name, actual in gradients.items():
        expected = hf_model.get_parameter(to_hf_key(name)).grad
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-6, name


@pytest.mark.parametrize("decay", DECAY_RATES)
def test_logps_and_gradients_equal_transformers_on_random_forests(tmp_path, decay):
    """From branches shorter than the convolution, which split the heads into groups, to those of several chunks."""
    directory = make_hybrid_model(tmp_path, DECAY_RATES[decay])
    for seed, (sequence_count, longest) in enumerate([(1, 3), (20, 4), (8, 12), (8, 40), (6, 90), (4, 300)]):
        _, model = load_model(directory)
        hf_model = AutoModelForCausalLM.from_pretrained(directory)
        sequences = make_random_sequences(seed, sequence_count, longest)
        actual = compute_logps(model, sequences)
        expected = compute_hf_logps(hf_model, sequences)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
        ((actual + expected) @ torch.linspace(-1, 1, sequence_count)).backward()
        assert_gradients_equal({name: parameter.grad for name, parameter in model.named_parameters()}, hf_model)


def test_gradients_on_two_ranks_equal_transformers(train, tmp_path):
    """Each row's completion forks from an earlier row's, at a random word."""
    rng = np.random.default_rng(0)
    texts = [[]]
    for pair in make_pairs(12):
        parent = texts[rng.integers(len(texts))]
        texts.append(parent[: rng.integers(len(parent) + 1)] + pair["chosen"][0]["content"].split())
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "why", "completion": " ".join(text)} for text in texts[1:]])
    jobs = []
    for decay, decay_rate in DECAY_RATES.items():
        model = make_hybrid_model(tmp_path / decay, decay_rate)
        config = RECORD_GRADIENTS.format(path=tmp_path / f"{decay}.rank")
        jobs.append(("sft", dict(config=config, model=model, data=data, batch_size=12, micro_batch_tokens=100)))
    train.on_ranks(2, jobs)

    for decay in DECAY_RATES:
        gradients, loss, sequences = torch.load(tmp_path / f"{decay}.rank0", weights_only=False)
        hf_model = AutoModelForCausalLM.from_pretrained(tmp_path / decay)
        expected_loss = -compute_hf_logps(hf_model, sequences).sum() / sum(mask.sum() for _, mask in sequences)
        expected_loss.backward()
        assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
        assert_gradients_equal(gradients, hf_model)


@pytest.mark.parametrize("seed", range(20))
def test_chunks_follow_the_trees_paths_and_bound_their_padding(seed):
    rng = np.random.default_rng(seed)
    sequences = [sequence.ids for sequence in make_random_sequences(seed, 12, rng.choice([3, 20, 200]))]
    tree = build_tree(sequences, [False] * len(sequences))
    token_count = len(tree.tokens)
    last_tokens = np.array([path[-1] for path in tree.paths])
    plan = plan_chunks(tree.get_parents(), last_tokens, 4, torch.device("cpu"))

    chunk_tokens = [np.flatnonzero(plan.token_chunks == i).tolist() for i in range(plan.token_chunks.max() + 1)]
    assert all(plan.token_offsets[tokens].tolist() == list(range(len(tokens))) for tokens in chunk_tokens)
    chunks = iter(chunk_tokens)
    level_paths = [[]]
    paths = []
    for parents in plan.parents_by_level:
        level_paths = [level_paths[parent] + next(chunks) for parent in parents]
        paths += level_paths
    assert [paths[chunk] for chunk in plan.token_chunks[last_tokens]] == [path.tolist() for path in tree.paths]
    for path in tree.paths:
        assert plan.conv_indices[:, path[-1]].tolist() == [*range(token_count, token_count + 3), *path][-4:]
    assert len(chunk_tokens) * plan.chunk_size / plan.head_group_count <= MAX_COST_RATIO * token_count


@pytest.mark.parametrize("branch_length", [256, 8, 1])
def test_memory_estimate_covers_the_backward_pass_of_any_tree(branch_length):
    shape = DeltaNetShape(16, 16, 128, 128, 4)
    token_count = 256
    parents = np.arange(token_count) - 1
    parents[::branch_length] = -1
    delta_rule_fn = make_tree_delta_rule(parents, shape, torch.bfloat16, torch.device("cpu"))
    inputs = [torch.randn(token_count, shape.channels).bfloat16(), torch.randn(shape.channels, 1, 4).bfloat16()]
    inputs += [-torch.rand(token_count, 16), torch.rand(token_count, 16)]
    output = delta_rule_fn(*(tensor.requires_grad_() for tensor in inputs))
    grad_output = torch.ones_like(output)
    tracker = MemTracker()
    with tracker:
        output.backward(grad_output)
    tracked_bytes = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] / token_count
    _, estimated_bytes = estimate_deltanet_bytes(shape, torch.bfloat16.itemsize)
    assert 0.6 * estimated_bytes < tracked_bytes < 1.02 * estimated_bytes


def test_dpo_matches_the_plain_loop_with_any_memory_option_and_resumes(train, hybrid, tmp_path):
    expected_metrics, _ = run_plain_loop(hybrid, "dpo")
    settings = dict(model=hybrid, **IN_ORDER)
    single = train("dpo", save_every=2, keep_checkpoints=9, **settings)
    options = dict(ac_mode="full", cpu_offload=True, reshard_after_forward=True, custom_sharded_layers="linear_attn")
    interrupted = copy_interrupted_run(single, tmp_path / "interrupted")
    jobs = [("dpo", settings | options | dict(micro_batch_tokens=1)), ("dpo", settings | dict(out_dir=interrupted))]
    for output_directory in [single, *train.on_ranks(2, jobs)]:
        actual_metrics = [(line["loss"], line["grad_norm"]) for line in read_metrics(output_directory)]
        np.testing.assert_allclose(actual_metrics, expected_metrics, rtol=2e-3, atol=1e-4)


def test_reward_model_equals_transformers_and_scores_online_dpo_and_eval(train, hybrid, pairs, tmp_path, capsys):
    reward_directory = train("reward", model=hybrid, max_steps=2) / "final"
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(reward_directory)
    assert hf_model.config.architectures == [type(hf_model).__name__]
    _, model = load_model(reward_directory)
    ids = np.arange(3, 90, dtype=np.int32)
    actual = answer_scores(model, Batch([Row(0, [Tokens(ids, ids > 3)])], model.device))
    torch.testing.assert_close(actual, hf_model(torch.tensor(ids[None]).long()).logits[0])

    online = train("online_dpo", model=hybrid, reward=reward_directory, lora_rank=2, max_steps=2)
    assert all(line["grad_norm"] > 0 for line in read_metrics(online))
    settings = dict(data=pairs, reward=reward_directory, max_new_tokens=4, cache_dir=tmp_path / "cache")
    capsys.readouterr()
    eval_script.main([settings | dict(model=online / "adapter")])
    assert "objective/scores" in capsys.readouterr().out


def test_grpo_samples_alike_from_a_sharded_model(train, hybrid):
    settings = dict(model=hybrid, num_samples=3, max_steps=2, lr=1e-4)
    expected = train("grpo", REWARD, **settings)
    stay_sharded = "import shard\nshard.MAX_UNSHARDED_MEMORY_FRACTION = 0\n"
    (actual,) = train.on_ranks(2, [("grpo", settings | dict(config=stay_sharded + REWARD))])
    assert_same_run(actual, expected, 1e-4)
    assert all(line["sampling/logp_gap"] < 1e-4 for line in read_metrics(actual))


def test_export_of_a_4_bit_run_is_the_quantized_model(train, hybrid):
    _, model = load_model(hybrid, lora_rank=2, quantize=True)
    final = train("sft", model=hybrid, lora_rank=2, quantize=True, lr=0, max_steps=1) / "final"
    sequences = make_random_sequences(0)
    actual = compute_hf_logps(AutoModelForCausalLM.from_pretrained(final), sequences)
    torch.testing.assert_close(actual, compute_logps(model, sequences), rtol=1e-5, atol=1e-3)


def make_published_model(directory):
    """A multimodal model with multi-token prediction, whose tokenizer_config.json names Qwen2's class."""
    rope = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
    text_settings = dict(rope_parameters=rope, tie_word_embeddings=True, mtp_num_hidden_layers=1, eos_token_id=0)
    make_hybrid_model(directory, attn_output_gate=True, output_gate_type="swish", **text_settings)
    config = transformers.Qwen3_5Config(
        text_config=transformers.AutoConfig.from_pretrained(directory).to_dict(),
        vision_config=dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32),
        tie_word_embeddings=True,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    tensors = load_file(directory / "model.safetensors") | {"mtp.fc.weight": torch.ones(32, 64)}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})

    source = make_tokenizer()
    bpe = json.loads(source.backend_tokenizer.to_str())["model"]
    tokenizer = transformers.Qwen3_5Tokenizer(
        bpe["vocab"], list(map(tuple, bpe["merges"])), eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"]
    )
    tokenizer.save_pretrained(directory)
    config_path = directory / "tokenizer_config.json"
    config_path.write_text(config_path.read_text().replace("Qwen3_5Tokenizer", "Qwen2Tokenizer"))
    return directory


def test_published_layout_trains_and_exports_for_transformers_and_peft(train, tmp_path):
    directory = make_published_model(tmp_path / "model")
    assert load_tokenizer(str(directory)).eos_ids == [0, 2]
    sequences = make_random_sequences(0)
    initial = compute_hf_logps(AutoModelForImageTextToText.from_pretrained(directory), sequences)
    torch.testing.assert_close(compute_logps(load_model(directory)[1], sequences), initial, rtol=1e-5, atol=1e-4)

    output_directory = train("sft", model=directory, lora_rank=2, lr=1e-2, max_steps=2, show_samples=0)
    expected = compute_logps(load_model(output_directory / "adapter")[1], sequences)
    assert (expected - initial).abs().min() > 0.01
    merged, loading_info = AutoModelForCausalLM.from_pretrained(output_directory / "final", output_loading_info=True)
    assert not any(loading_info.values())
    assert merged.config.mtp_num_hidden_layers == 0
    assert merged.config.rope_parameters["mrope_section"] == [2, 1, 1]
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(directory), output_directory / "adapter")
    peft_model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(directory), output_directory / "adapter"
    )
    for hf_model in (merged, peft_model):
        torch.testing.assert_close(compute_hf_logps(hf_model, sequences), expected, rtol=1e-5, atol=1e-3)

    def split_words(model_directory):
        return AutoTokenizer.from_pretrained(model_directory).backend_tokenizer.pre_tokenizer.pre_tokenize_str("हिन्दी")

    assert split_words(output_directory / "final") == split_words(directory)


def test_reward_adapter_of_the_published_layout_loads_in_peft(train, tmp_path):
    directory = make_published_model(tmp_path / "model")
    output_directory = train("reward", model=directory, lora_rank=2, lr=1e-2, max_steps=3, show_samples=0)
    model_class = transformers.AutoModelForSequenceClassification
    peft_model = PeftModel.from_pretrained(
        model_class.from_pretrained(directory, num_labels=1), output_directory / "adapter"
    )
    input_ids = torch.arange(3, 90)[None]
    expected = model_class.from_pretrained(output_directory / "final")(input_ids).logits
    torch.testing.assert_close(peft_model(input_ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_multimodal_classifier_scores_a_padded_batch_as_it_scores_each_sequence(tmp_path):
    directory = make_published_model(tmp_path)
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=1)
    hf_model.save_pretrained(directory)
    reward = load_reward_model(Config(dtype="float32"), str(directory), is_raw=True)
    sequences = [list(range(3, 30)), list(range(5, 9))]
    expected = [hf_model(torch.tensor([ids])).logits.item() for ids in sequences]
    assert reward.score_sequences(sequences) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "qwen3_5_moe"}, "qwen3_5_moe is not implemented"),
        ({"model_type": "qwen3_5_moe_text"}, "qwen3_5_moe_text is not implemented"),
        ({"model_type": "qwen3_5"}, "text_config"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"layer_types": ["sliding_attention", *QWEN3_5["layer_types"]]}, "layer_types"),
    ],
)
def test_unsupported_config_is_refused_by_name(hybrid, change, message):
    with pytest.raises(UserError, match=message):
        read_architecture(get_text_config(json.loads((hybrid / "config.json").read_text()) | change))


def test_model_without_weight_files_starts_with_transformers_initial_values(hybrid, tmp_path):
    directory = shutil.copytree(hybrid, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    block = load_model(directory)[1].layers[0]
    assert not block.input_layernorm.weight.any()
    assert block.linear_attn.norm.weight.eq(1).all() and block.linear_attn.dt_bias.eq(1).all()
    assert 0.01 <= block.linear_attn.A_log.exp().min() < block.linear_attn.A_log.exp().max() <= 16
