"""bf16 hides no update: in the forward pass, in final/, and from one training stage to the next."""

import math
import sys

import pytest
import torch
from helpers import (
    compute_logps,
    load_flat_weights,
    load_model,
    make_model,
    make_random_sequences,
    make_tokenizer,
    measure_retained_update,
    read_metrics,
)
from transformers import AutoModelForCausalLM

import export
from inference.inference_model import open_inference_model
from ops.rounding import add_dither, cast_with_dither

FULLY_RETAINED = pytest.approx(1, abs=0.1)


@pytest.fixture(scope="module")
def bf16_model(tmp_path_factory):
    """Stored in bf16, as published weights are."""
    directory = tmp_path_factory.mktemp("bf16")
    make_model(directory, hidden_size=64, intermediate_size=256, initializer_range=0.1)
    AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(directory)
    return directory


def test_dither_rounds_back_and_does_not_depend_on_the_sharding():
    weight = torch.randn(3000, 201, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[0, :4] = torch.tensor([0.0, -0.0, 1.0, -2.0])
    dithered = add_dither(weight.clone(), 0, "w")
    assert torch.equal(dithered.bfloat16().float(), weight)
    assert not dithered[0, :2].any()
    assert torch.equal(dithered[1777:], add_dither(weight[1777:].clone(), 0, "w", first_row=1777))
    for seed, name in [(1, "w"), (0, "v")]:
        assert (dithered != add_dither(weight.clone(), seed, name)).float().mean() > 0.99


@pytest.mark.parametrize("value", [1.001, 0.999, -0.10001])
def test_dithered_cast_is_unbiased(value):
    rounded = cast_with_dither(torch.full((500, 500), value), torch.bfloat16, 0, "w")
    assert rounded.double().mean() == pytest.approx(value, abs=5e-6)


@pytest.mark.parametrize(
    "script, lora_rank, lr", [("sft", 0, 1e-5), ("dpo", 0, 1e-5), ("sft", 4, 3e-5), ("dpo", 4, 3e-5)]
)
def test_bfloat16_run_and_its_export_follow_fp32(train, bf16_model, pairs, script, lora_rank, lr):
    settings = dict(model=bf16_model, eval_data=pairs, epochs=3, lr=lr, lora_rank=lora_rank, show_samples=0)
    fp32_run = train(script, dtype="float32", **settings)
    bf16_run = train(script, dtype="bfloat16", **settings)
    first, *_, last = read_metrics(fp32_run)
    loss_change = last["eval/loss"] - first["eval/start/loss"]
    assert read_metrics(bf16_run)[-1]["eval/loss"] == pytest.approx(last["eval/loss"], abs=0.1 * abs(loss_change))
    assert AutoModelForCausalLM.from_pretrained(bf16_run / "final").dtype == torch.bfloat16
    assert measure_retained_update(bf16_model, fp32_run / "final", bf16_run / "final") == FULLY_RETAINED


def test_export_is_the_evaluated_model_at_any_world_size(train, bf16_model, pairs):
    settings = dict(dtype="bfloat16", eval_data=pairs, show_samples=0, lr=1e-5)
    run = train("sft", model=bf16_model, **settings)
    weights = load_flat_weights(run / "final")
    reloaded_run = train("sft", model=run / "final", **settings | {"lr": 0})
    assert read_metrics(reloaded_run)[0]["eval/start/loss"] == read_metrics(run)[-1]["eval/loss"]
    assert torch.equal(load_flat_weights(reloaded_run / "final"), weights)

    (sharded_run,) = train.on_ranks(2, [("sft", dict(model=bf16_model, **settings))])
    is_updated = weights != load_flat_weights(bf16_model)
    assert (load_flat_weights(sharded_run / "final") == weights)[is_updated].float().mean() > 0.9


@pytest.mark.parametrize("export_name", ["final", "adapter"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_bfloat16_run_keeps_the_update_of_its_fp32_base(train, bf16_model, export_name, lora_rank):
    sft_run = train("sft", model=bf16_model, lora_rank=4, lr=1e-4)
    settings = dict(dtype="bfloat16", lora_rank=lora_rank, lr=0, ref_mem_strategy="copy")
    dpo_run = train("dpo", model=sft_run / export_name, **settings)
    assert all(line["loss"] == pytest.approx(math.log(2), abs=1e-6) for line in read_metrics(dpo_run))
    assert measure_retained_update(bf16_model, sft_run / "final", dpo_run / "final") == FULLY_RETAINED


def test_export_to_bfloat16_keeps_the_update(train, bf16_model, tmp_path, monkeypatch):
    fp32_export = train("sft", model=bf16_model, lr=1e-5) / "final"
    monkeypatch.setattr(sys, "argv", ["export.py", str(fp32_export), str(tmp_path / "bf16"), "--dtype=bfloat16"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    export.main()
    assert measure_retained_update(bf16_model, fp32_export, fp32_export) < 0.3  # with plain rounding
    assert measure_retained_update(bf16_model, fp32_export, tmp_path / "bf16/final") == FULLY_RETAINED


@pytest.mark.parametrize("lora_rank", [0, 2])
@torch.no_grad()
def test_inference_model_equals_the_policy(tmp_path, lora_rank):
    directory = make_model(tmp_path, tokenizer=make_tokenizer(eos_token="<|endoftext|>"))
    cfg, policy = load_model(directory, new_token=2, dtype="bfloat16", lora_rank=lora_rank)
    for parameter in policy.get_trainable_parameters().values():
        parameter += 1e-4
    sequences = make_random_sequences(0)
    with open_inference_model(cfg, policy) as inference_model:
        copy = inference_model.transformer
        assert torch.equal(copy.head.get_weight(), policy.head.get_weight().bfloat16())
        torch.testing.assert_close(compute_logps(copy, sequences), compute_logps(policy, sequences), rtol=1e-4, atol=0)
