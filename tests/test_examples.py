"""The scripts and configs in examples/, against TRL or plain arithmetic on transformers' models."""

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trl
from helpers import (
    ROOT,
    SCRIPTS,
    assert_same_run,
    compute_hf_logps,
    interrupt_run,
    make_model,
    make_pairs,
    read_metrics,
    write_jsonl,
)
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import engine
import train_dpo
from errors import UserError
from examples import gsm8k, train_dapo, train_distill_kl, train_grpo_variants, train_rloo
from rollout import Environment

LENGTH_REWARD = "def reward(prompts, completions, rows):\n    return [len(text) / 10 for text in completions]\n"
# The samples of a row with `is_constant` all tie.
PARTLY_TIED_REWARD = """
def reward(prompts, completions, rows):
    return [0.1 if row["is_constant"] else sum(map(ord, text)) % 97 / 97 for text, row in zip(completions, rows)]
"""
MAX_NEW_TOKENS = 8  # set by the `train` fixture


def record_accumulated_rows(monkeypatch, script):
    """Return a list that receives the rows of each of the script's steps."""
    steps = []

    def accumulate(cfg, model, rows, *args, **options):
        steps.append(rows)
        return engine.accumulate(cfg, model, rows, *args, **options)

    monkeypatch.setattr(script, "accumulate", accumulate)
    return steps


def record_rollouts(monkeypatch):
    """Return a list that receives the groups of each rollout."""
    rollouts = []
    original_rollout = Environment.rollout

    def rollout(*args, **options):
        rollouts.append(original_rollout(*args, **options))
        return rollouts[-1]

    monkeypatch.setattr(Environment, "rollout", rollout)
    return rollouts


def load_hf_model(directory):
    return AutoModelForCausalLM.from_pretrained(directory).eval()


def assert_steps_equal(out, policy, steps, compute_loss):
    """Compare a run with AdamW on transformers' model and the loss `compute_loss(step, policy)`."""
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, weight_decay=0)
    for step, metrics in zip(steps, read_metrics(out), strict=True):
        loss = compute_loss(step, policy)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        expected = pytest.approx((loss.item(), grad_norm.item()), rel=2e-3, abs=1e-4)
        assert (metrics["loss"], metrics["grad_norm"]) == expected
        optimizer.step()
        optimizer.zero_grad()
    for key, weight in load_file(out / "final/model.safetensors").items():
        assert (weight - policy.state_dict()[key]).abs().mean() < 1e-5, key


def compute_row_logps(model, rows):
    """[rows, sequences per row]"""
    return torch.stack([compute_hf_logps(model, row.answers) for row in rows])


def compute_distributions(model, sequence, temperature=1.0):
    """[targets, vocab]: the log-probs at each target of one sequence."""
    ids = torch.tensor(sequence.ids, dtype=torch.long)
    logits = model(ids[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1)[torch.tensor(sequence.is_target[1:])]


def write_partly_tied_prompts(directory, count):
    rows = [{"prompt": row["prompt"], "is_constant": i % 3 == 1} for i, row in enumerate(make_pairs(count))]
    return write_jsonl(directory / "prompts.jsonl", rows)


def make_trl_trainer(model_directory, tmp_path, **settings):
    """A GRPOTrainer, of which only the model and the loss are used."""
    config = trl.GRPOConfig(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        max_completion_length=MAX_NEW_TOKENS,
        **settings,
    )
    prompts = datasets.Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(str(model_directory), lambda **_: [], config, prompts)
    trainer.model.eval()
    return trainer


def make_trl_inputs(groups, sampling_policy, temperature, scale_advantages=True, mask_overlong=False):
    """GRPOTrainer's padded batch for these groups."""
    columns = {name: [] for name in ("prompt", "completion", "mask", "old_logps", "sampler_logps", "advantages")}
    for group in groups:
        scores = torch.tensor(group.scores, dtype=torch.float32)
        advantages = scores - scores.mean()
        if scale_advantages:
            advantages = advantages / (scores.std() + 1e-4)
        columns["advantages"].append(advantages * (scores != scores[0]).any())
        for i, sequence in enumerate(group.answers):
            completion = torch.tensor(sequence.ids[sequence.is_target], dtype=torch.long)
            with torch.no_grad():
                distributions = compute_distributions(sampling_policy, sequence, temperature)
            is_trained = bool(group.has_eos[i]) or not mask_overlong
            columns["prompt"].append(torch.tensor(sequence.ids[~sequence.is_target], dtype=torch.long))
            columns["completion"].append(completion)
            columns["mask"].append(torch.full_like(completion, is_trained))
            columns["old_logps"].append(distributions.gather(1, completion[:, None])[:, 0])
            columns["sampler_logps"].append(torch.tensor(group.values["sampler_logps"][i], dtype=torch.float32))

    prompt_masks = [torch.ones_like(prompt) for prompt in columns["prompt"]]
    completion_mask = pad_sequence(columns["mask"], batch_first=True)
    return {
        "prompt_ids": pad_sequence(columns["prompt"], batch_first=True, padding_side="left"),
        "prompt_mask": pad_sequence(prompt_masks, batch_first=True, padding_side="left"),
        "completion_ids": pad_sequence(columns["completion"], batch_first=True),
        "completion_mask": completion_mask,
        "old_per_token_logps": pad_sequence(columns["old_logps"], batch_first=True),
        "sampling_per_token_logps": pad_sequence(columns["sampler_logps"], batch_first=True),
        "advantages": torch.cat(columns["advantages"]),
        "num_items_in_batch": completion_mask.sum(),
    }


def assert_steps_equal_trl(out, trainer, rollouts, rollout_epochs, **input_options):
    inputs = {}

    def compute_loss(step, policy):
        groups, epoch = step
        if epoch == 0:
            inputs.update(make_trl_inputs(groups, policy, trainer.temperature, **input_options))
        return trainer._compute_loss(policy, inputs)

    steps = []
    for groups in rollouts:
        steps += [(groups, epoch) for epoch in range(rollout_epochs)]
    assert_steps_equal(out, trainer.model, steps, compute_loss)


@pytest.fixture(scope="module")
def often_stopping_model(tmp_path_factory):
    """One token in ten is a stop token, so completions differ in length, and some reach max_new_tokens."""
    return make_model(tmp_path_factory.mktemp("stopping"), eos_token_id=[2, *range(260, 295)])


def test_dpop_equals_plain_arithmetic(train, tiny, monkeypatch):
    steps = record_accumulated_rows(monkeypatch, train_dpo)
    # The penalty is not differentiable where the policy equals the reference, so both sides shift it by 1e-3.
    config = (ROOT / "examples/dpop.py").read_text().replace("-pairs.chosen_ratio", "-pairs.chosen_ratio - 1e-3")
    out = train("dpo", config)
    reference = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    penalties = []

    def compute_loss(rows, policy):
        chosen, rejected = (compute_row_logps(policy, rows) - compute_row_logps(reference, rows)).T
        penalty = (-chosen - 1e-3).clamp(min=0)
        penalties.append(penalty)
        return -F.logsigmoid(0.1 * (chosen - rejected - 5 * penalty)).mean()

    assert_steps_equal(out, load_hf_model(tiny), steps, compute_loss)
    assert torch.cat(penalties).max() > 0.1


@pytest.mark.parametrize(
    "completion, answer, expected_score",
    [
        ("She has 48 + 24 = 72 clips.", "72", 1),
        ("It costs $1,250.00.", "1250", 1),
        ("#### 1250", "1,250", 1),
        ("The change is -$3", "-3", 1),
        ("10-3", "-3", 0),
        ("It is 72, or 73", "72", 0),
        ("1,2,3", "3", 1),
        ("0.72", "72", 0),
        (".5", "5", 0),
        ("No idea.", "0", 0),
    ],
)
def test_gsm8k_reward_compares_last_numbers(completion, answer, expected_score):
    solution = f"48/2 = <<48/2=24>>24\n#### {answer}"
    rows = [{"answer": solution}, {"messages": [{"role": "assistant", "content": solution}]}]
    assert gsm8k.reward([], [completion] * 2, rows) == [expected_score] * 2


@pytest.mark.parametrize("script", ["online_dpo", "grpo"])
def test_gsm8k_config_trains(train, tmp_path, script):
    rows = [{"question": f"what is {i}", "answer": f"#### {i % 10}"} for i in range(16)]
    config = (ROOT / "examples/gsm8k.py").read_text()
    out = train(script, config, data=write_jsonl(tmp_path / "sums.jsonl", rows), num_samples=32, batch_size=16)
    (metrics,) = read_metrics(out)
    assert 0 < metrics["objective/scores"] < 0.5
    assert metrics["grad_norm"] > 0
    if script == "online_dpo":
        assert metrics["pairs"] > 0


@pytest.mark.parametrize("micro_batch_tokens", [1, 9999])
def test_rloo_equals_plain_arithmetic(train, tiny, monkeypatch, micro_batch_tokens):
    rollouts = record_rollouts(monkeypatch)
    out, args = train.args(LENGTH_REWARD, num_samples=3, micro_batch_tokens=micro_batch_tokens, beta=0.5)
    train_rloo.main(args)
    reference = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)

    def compute_loss(groups, policy):
        logps = compute_row_logps(policy, groups)
        kl = logps.detach() - compute_row_logps(reference, groups)
        rewards = torch.tensor([group.scores.tolist() for group in groups]) - 0.5 * kl
        baselines = (rewards.roll(1, 1) + rewards.roll(2, 1)) / 2
        return -((rewards - baselines) * logps).mean()

    assert_steps_equal(out, load_hf_model(tiny), rollouts, compute_loss)
    with pytest.raises(UserError, match="script has changed"):
        SCRIPTS["online_dpo"].main(args)
    assert len((ROOT / "examples/train_rloo.py").read_text().splitlines()) < 100


@pytest.mark.parametrize(
    "algorithm, settings, trl_settings",
    [
        ("gspo", {}, dict(loss_type="grpo", importance_sampling_level="sequence", epsilon=3e-4, epsilon_high=4e-4)),
        ("cispo", dict(epsilon_high=0.1), dict(loss_type="cispo", epsilon_high=1.1)),
        ("dr_grpo", {}, dict(loss_type="dr_grpo", epsilon=0.2)),
    ],
)
def test_grpo_variant_equals_trl(train, often_stopping_model, tmp_path, monkeypatch, algorithm, settings, trl_settings):
    rollouts = []
    original_rollout = Environment.rollout
    rng = np.random.default_rng(0)

    def rollout_with_inexact_sampler(*args, **options):
        """In fp32 the sampler equals the trainer, which would make every importance weight 1."""
        groups = original_rollout(*args, **options)
        for group in groups:
            exact_logps = group.values["sampler_logps"]
            group.values["sampler_logps"] = [logps + rng.normal(0, 0.7, len(logps)) for logps in exact_logps]
        rollouts.append(groups)
        return groups

    monkeypatch.setattr(Environment, "rollout", rollout_with_inexact_sampler)
    data = write_partly_tied_prompts(tmp_path, 6)
    settings = settings | dict(batch_size=3, num_samples=4, rollout_epochs=2, temperature=0.8, micro_batch_tokens=60)
    out, args = train.args(PARTLY_TIED_REWARD, model=often_stopping_model, data=data, algorithm=algorithm, **settings)
    train_grpo_variants.main(args)
    assert any(group.is_tied for groups in rollouts for group in groups)

    truncation = dict(vllm_importance_sampling_mode="token_truncate", vllm_importance_sampling_clip_max=2.0)
    trainer = make_trl_trainer(often_stopping_model, tmp_path, temperature=0.8, **truncation, **trl_settings)
    trainer.use_vllm = True  # the loss applies importance sampling only then
    assert_steps_equal_trl(out, trainer, rollouts, 2, scale_advantages=algorithm != "dr_grpo")


def test_dapo_refills_tied_groups_and_equals_trl(train, often_stopping_model, tmp_path, monkeypatch):
    rollouts = record_rollouts(monkeypatch)
    data = write_partly_tied_prompts(tmp_path, 6)
    settings = dict(batch_size=3, num_samples=4, rollout_epochs=2, shuffle=False, micro_batch_tokens=60)
    out, args = train.args(PARTLY_TIED_REWARD, model=often_stopping_model, data=data, **settings)
    train_dapo.main(args)

    # Each batch of the data has a tied prompt. A step samples until it has 3 groups that give a gradient.
    expected_rollouts = []
    useful_groups = []
    for groups in rollouts:
        useful_groups += [group for group in groups if np.ptp(group.scores) > 0 and group.has_eos.any()]
        if len(useful_groups) >= 3:
            expected_rollouts.append(useful_groups[:3])
            useful_groups = []
    assert not useful_groups
    assert not np.all([group.has_eos for group in expected_rollouts[0]])
    for metrics in read_metrics(out):
        assert metrics["prompts"] > metrics["trained_prompts"] == 3

    trainer = make_trl_trainer(often_stopping_model, tmp_path, loss_type="dapo", epsilon=0.2, epsilon_high=0.28)
    assert_steps_equal_trl(out, trainer, expected_rollouts, 2, mask_overlong=True)


def test_dapo_resumes_with_same_refills(train, often_stopping_model, tmp_path, monkeypatch):
    data = write_partly_tied_prompts(tmp_path, 6)
    settings = dict(model=often_stopping_model, data=data, batch_size=3, num_samples=4, shuffle=False)
    expected_out, args = train.args(PARTLY_TIED_REWARD, **settings)
    train_dapo.main(args)
    out, args = train.args(PARTLY_TIED_REWARD, **settings)
    interrupt_run(monkeypatch, 1, lambda: train_dapo.main(args))
    train_dapo.main(args)
    assert_same_run(out, expected_out)


def test_dapo_stops_refilling_at_max_refills(train, monkeypatch):
    rollouts = record_rollouts(monkeypatch)
    constant_reward = "def reward(prompts, completions, rows):\n    return [0.1] * len(rows)\n"
    _, args = train.args(constant_reward, num_samples=2, max_refills=2, max_steps=1, mask_overlong=False)
    with pytest.raises(UserError, match="gradient"):
        train_dapo.main(args)
    assert len(rollouts) == 3


def test_distillation_equals_full_vocabulary_kl(train, tiny, pairs, tmp_path, monkeypatch):
    teacher_directory = make_model(tmp_path / "teacher", "Mistral", seed=1, sliding_window=5, hidden_size=64)
    teacher = AutoModelForCausalLM.from_pretrained(teacher_directory).requires_grad_(False)
    steps = record_accumulated_rows(monkeypatch, train_distill_kl)
    evaluated_groups = []

    def evaluate(cfg, model, groups, *args):
        evaluated_groups.append(groups)
        return engine.evaluate(cfg, model, groups, *args)

    monkeypatch.setattr(train_distill_kl, "evaluate", evaluate)
    monkeypatch.setattr(train_distill_kl, "CHUNK_TOKENS", 5)
    settings = dict(teacher=teacher_directory, eval_data=pairs, micro_batch_tokens=60, show_samples=0)
    out, args = train.args(**settings)
    train_distill_kl.main(args)

    def compute_kl(groups, student):
        sequences = [sequence for group in groups for sequence in group.answers]
        student_logps = torch.cat([compute_distributions(student, sequence) for sequence in sequences])
        teacher_logps = torch.cat([compute_distributions(teacher, sequence) for sequence in sequences])
        return F.kl_div(teacher_logps, student_logps, log_target=True, reduction="batchmean")

    assert_steps_equal(out, load_hf_model(tiny), steps, compute_kl)
    expected_kl = compute_kl(evaluated_groups[-1], AutoModelForCausalLM.from_pretrained(out / "final")).item()
    assert read_metrics(out)[-1]["eval/loss"] == pytest.approx(expected_kl, rel=1e-4)


def test_examples_give_same_run_on_two_ranks(train, often_stopping_model, tiny, tmp_path, monkeypatch):
    data = write_partly_tied_prompts(tmp_path, 6)
    common = dict(model=often_stopping_model, data=data, batch_size=3, num_samples=3, show_samples=0)
    jobs = [
        (train_grpo_variants, dict(config=PARTLY_TIED_REWARD, rollout_epochs=2)),
        (train_dapo, dict(config=PARTLY_TIED_REWARD)),
        (train_distill_kl, dict(teacher=tiny, reshard_after_forward=True, custom_sharded_layers="lm_head")),
    ]
    named_jobs = []
    for script, settings in jobs:
        monkeypatch.setitem(SCRIPTS, script.__name__, script)
        named_jobs.append((script.__name__, common | settings | dict(micro_batch_tokens=40)))
    for out, (name, settings) in zip(train.on_ranks(2, named_jobs), named_jobs, strict=True):
        expected_metrics = read_metrics(train(name, **settings))
        for actual, expected in zip(read_metrics(out), expected_metrics, strict=True):
            assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-3, abs=1e-5)
            assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
