"""Preference losses against TRL's trainer and against closed-form values, and the optimizer step."""

import math
from types import SimpleNamespace

import datasets
import pytest
import torch
import trl
from helpers import TRL_ARGUMENTS, Config, load_model, make_model, read_metrics, write_jsonl

from engine import learning_rate, make_optimizer, update
from errors import UserError
from loss import preference_sums

ROWS = [
    {"prompt": "why is the sky", "chosen": " so blue", "rejected": " a red cat on a mat"},
    {"prompt": "one two", "chosen": " three ok yes no", "rejected": " tree"},
    {"prompt": "the cat", "chosen": " sat on a mat", "rejected": " is green"},
]


@pytest.mark.parametrize(
    "loss, label_smoothing, sft_weight",
    [
        ("sigmoid", 0.0, 0),
        ("robust", 0.2, 0),
        ("hinge", 0.0, 0),
        ("ipo", 0.0, 0),
        ("sigmoid_norm", 0.0, 0),
        ("apo_zero", 0.0, 0),
        ("apo_down", 0.0, 0),
        ("sigmoid", 0.0, 1),
    ],
)
def test_losses_and_gradients_equal_trl(train, tmp_path, loss, label_smoothing, sft_weight):
    model = make_model(tmp_path / "model")
    output_directory = train(
        "dpo",
        model=model,
        data=write_jsonl(tmp_path / "rows.jsonl", ROWS),
        loss=loss,
        label_smoothing=label_smoothing,
        sft_weight=sft_weight,
        micro_batch_tokens=1,
        epochs=3,
        chat_template="none",
    )
    config = trl.DPOConfig(
        tmp_path / "trl",
        **TRL_ARGUMENTS,
        loss_type=[loss, "sft"] if sft_weight else [loss],
        label_smoothing=label_smoothing,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
    )
    trainer = trl.DPOTrainer(str(model), args=config, train_dataset=datasets.Dataset.from_list(ROWS))
    trainer.train()
    for actual, expected in zip(read_metrics(output_directory), trainer.state.log_history[:3], strict=True):
        for name in ("loss", "grad_norm", "rewards/margins", "logps/chosen"):
            assert actual[name] == pytest.approx(expected[name], rel=2e-4, abs=1e-4)


def compute_sums(logps, reference_logps, **settings):
    """For pairs with 2 chosen and 4 rejected tokens."""
    batch = SimpleNamespace(lengths=torch.tensor([2, 4] * (len(logps) // 2)), mean_length=2.0, rows=[])
    sums = preference_sums(Config(**settings), batch, torch.tensor(logps), torch.tensor(reference_logps))
    return {name: value.item() for name, value in sums.items()}


def softplus(x):
    return math.log(1 + math.exp(x))


def test_sigmoid_loss_equals_its_closed_form():
    assert compute_sums([-10.0, -12.0], [-11.0, -11.0])["loss"] == pytest.approx(0.598139, abs=1e-6)

    with_tie = compute_sums([-10.0, -12.0, -5.0, -5.0], [-11.0, -11.0, -5.0, -5.0])
    assert with_tie["loss"] == pytest.approx(0.598139 + math.log(2))
    assert with_tie["rewards/accuracies"] == 1.5

    large_logps = compute_sums([-300.2, -300.7], [0.0, 0.0], beta=1.0)
    assert large_logps["rewards/margins"] == pytest.approx(0.5, abs=1e-4)

    smoothed = compute_sums([-10.0, -12.0], [-11.0, -11.0], label_smoothing=0.1)
    assert smoothed["loss"] == pytest.approx(0.9 * softplus(-0.2) + 0.1 * softplus(0.2))


def test_reference_free_losses_equal_their_closed_forms():
    logps = [-2.0, -12.0]
    assert compute_sums(logps, [0.0, 0.0], loss="simpo", beta=2.0)["loss"] == pytest.approx(softplus(-(2 * 2 - 0.5)))
    # Online, a reference is loaded for the logged KL, and SimPO must ignore it.
    assert compute_sums(logps, [-7.0, -1.0], loss="simpo") == compute_sums(logps, [0.0, 0.0], loss="simpo")
    chosen_log_odds, rejected_log_odds = [math.log(p / (1 - p)) for p in (math.exp(-1), math.exp(-3))]
    expected = 1 + 0.1 * softplus(rejected_log_odds - chosen_log_odds)
    assert compute_sums(logps, [0.0, 0.0], loss="orpo")["loss"] == pytest.approx(expected)


def test_reference_free_losses_train_without_a_reference(train, tmp_path):
    for loss in ("simpo", "orpo"):
        assert read_metrics(train("dpo", loss=loss))[0]["grad_norm"] > 0
    assert not (tmp_path / "cache/reference").exists()


def test_loss_from_a_config_file_is_used_and_its_shape_is_checked(train):
    actual = read_metrics(train("dpo", "def loss(pairs, cfg):\n    return (1 - cfg.beta * pairs.margin).relu()\n"))
    expected = read_metrics(train("dpo", loss="hinge"))
    assert [line["loss"] for line in actual] == [line["loss"] for line in expected]
    with pytest.raises(UserError, match="one loss per pair"):
        train("dpo", "def loss(pairs, cfg):\n    return pairs.margin.mean()\n")


def test_small_updates_accumulate_under_bfloat16(tiny):
    cfg, model = load_model(tiny, dtype="bfloat16")
    optimizers = make_optimizer(cfg, model)
    weight = model.norm.weight
    weight.data.fill_(0.02)
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        update(cfg, model, optimizers, 1e-6, 1.0)
    assert weight[0].item() == pytest.approx(0.019, abs=2e-6)


@pytest.mark.parametrize(
    "schedule, expected", [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_learning_rate_warms_up_and_follows_its_schedule(schedule, expected):
    cfg = Config(lr=1.0, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(cfg, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *expected])
