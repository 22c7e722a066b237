"""GRPO, and methods that change no shared file, against TRL or plain arithmetic, on one rank and on two."""

import copy
import json
import random
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trl
from helpers import (
    REWARD,
    ROOT,
    SCRIPTS,
    TRL_ARGUMENTS,
    assert_same_run,
    copy_interrupted_run,
    load_model,
    make_model,
    make_pairs,
    make_random_sequences,
    read_metrics,
    to_trl_rollout,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import engine
import plot
import reference
import shard
from batch import Batch, token_logps
from errors import UserError
from ops import logprobs
from packing import Row, get_sequences
from rollout import Environment

DRAW_FUNCTION = "run.curves.draw_panels"
CHECKPOINT_SETTINGS = {"epochs": 2, "save_every": 2, "keep_checkpoints": 9}


def compute_hf_token_logps(model, sequences, temperature=1.0):
    """Each target's log-prob and entropy, from a transformers model that runs one sequence at a time."""
    logps = []
    entropies = []
    for ids, loss_mask in sequences:
        input_ids = torch.tensor(ids, dtype=torch.long)
        predicts_target = torch.tensor(loss_mask[1:])
        logits = model(input_ids[None]).logits[0, :-1][predicts_target]
        distribution = (logits / temperature).log_softmax(-1)
        logps.append(distribution.gather(1, input_ids[1:][predicts_target, None])[:, 0])
        entropies.append(-(distribution.exp() * distribution).sum(1))
    return torch.cat(logps), torch.cat(entropies)


def compute_hf_log_ratio(policy, reference_model, sequence):
    policy_logps, _ = compute_hf_token_logps(policy, [sequence])
    reference_logps, _ = compute_hf_token_logps(reference_model, [sequence])
    return (policy_logps - reference_logps).sum()


def train_on_one_and_two_ranks(train, monkeypatch, script, **settings):
    """The rows of each call of `accumulate`, and both runs' output directories."""
    rows_by_step = []

    def record_rows(cfg, model, rows, *args, **kwargs):
        rows_by_step.append(rows)
        return engine.accumulate(cfg, model, rows, *args, **kwargs)

    monkeypatch.setattr(SCRIPTS[script], "accumulate", record_rows)
    one_rank = train(script, **settings)
    (two_ranks,) = train.on_ranks(2, [(script, settings | {"micro_batch_tokens": 60})])
    return rows_by_step, [one_rank, two_ranks]


def read_losses_and_norms(output_directory):
    return [(line["loss"], line["grad_norm"]) for line in read_metrics(output_directory)]


def assert_runs_match_hf_training(output_directories, model_directory, rows_by_step, compute_loss):
    """`compute_loss(rows, policy, reference)` returns the loss that is logged, and the one to differentiate."""
    policy = AutoModelForCausalLM.from_pretrained(model_directory)
    reference_model = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, weight_decay=0)
    expected = []
    for rows in rows_by_step:
        logged_loss, loss = compute_loss(rows, policy, reference_model)
        loss.backward()
        expected.append((logged_loss.item(), torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    for output_directory in output_directories:
        np.testing.assert_allclose(read_losses_and_norms(output_directory), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("weights", [(1, 0), (1, 0.7), (0, 1)])
def test_token_logps_and_entropy_have_the_gradients_of_transformers(tiny, monkeypatch, weights):
    monkeypatch.setitem(logprobs.MAX_LOGITS_PER_CHUNK, "cpu", 1)
    _, model = load_model(tiny)
    hf_model = AutoModelForCausalLM.from_pretrained(tiny)
    sequences = make_random_sequences(0)
    actual = token_logps(model, Batch([Row(0, sequences)], model.device), 0.7, True)
    expected = compute_hf_token_logps(hf_model, sequences, 0.7)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    direction = torch.linspace(-1, 1, len(actual[0]))
    for outputs in (actual, expected):
        sum(weight * output @ direction for weight, output in zip(weights, outputs, strict=True) if weight).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, hf_model.model.get_parameter(name).grad, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_one_batch_serves_models_with_different_attention(tiny, tmp_path):
    batch = Batch([Row(0, make_random_sequences(0))], torch.device("cpu"))
    for directory in (tiny, make_model(tmp_path, "Mistral", sliding_window=7)):
        _, model = load_model(directory)
        expected, _ = compute_hf_token_logps(AutoModelForCausalLM.from_pretrained(directory), batch.answers)
        torch.testing.assert_close(token_logps(model, batch), expected, rtol=1e-4, atol=1e-4)
    assert engine.count_targets(batch.rows) == len(expected)


def test_reference_cache_key_covers_every_file_that_runs_in_a_forward_pass(tiny):
    executed_files = set()

    def record_file(frame, event, arg):
        executed_files.add(frame.f_code.co_filename)

    resolved_cfg, policy = load_model(tiny)
    cfg = reference.Referenced(**{name: getattr(resolved_cfg, name) for name in reference.Referenced.names()})
    weights = reference.open_language_model(cfg, str(tiny))
    rows = [Row(0, make_random_sequences(0))]
    sys.setprofile(record_file)
    try:
        frozen_model = reference.Reference(cfg, policy, weights).frozen_model
        engine.attach(cfg, frozen_model, "reference", token_logps, rows)
    finally:
        sys.setprofile(None)
    project_files = {str(path) for path in [*ROOT.glob("*.py"), *ROOT.glob("*/*.py")] if path.parent.name != "tests"}
    hashed_files = {str(path) for path in reference.find_forward_sources()}
    assert str(ROOT / "model.py") in executed_files
    assert executed_files & project_files <= hashed_files
    assert str(ROOT / "lora.py") in hashed_files
    assert not {str(ROOT / "train_dpo.py"), str(ROOT / "loss.py")} & hashed_files


def train_with_grpo_trainer(model, rollouts, directory, **settings):
    """Train with TRL on the same samples and scores. Each rollout is a list of 2 groups of 3 samples."""
    remaining_rollouts = iter(rollouts)
    scores = []

    def replay_rollout(prompts, trainer):
        groups = next(remaining_rollouts)
        scores[:] = np.concatenate([group.scores for group in groups]).tolist()
        return to_trl_rollout(groups)

    config = trl.GRPOConfig(
        directory,
        **TRL_ARGUMENTS,
        num_train_epochs=1,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        num_generations=3,
        per_device_train_batch_size=6,
        gradient_checkpointing=False,
        **settings,
    )
    prompts = datasets.Dataset.from_list([{"prompt": "a"}] * 2 * len(rollouts))
    trainer = trl.GRPOTrainer(str(model), lambda **_: scores, config, prompts, rollout_func=replay_rollout)
    trainer.train()
    return trainer


REWARD_WITH_TIES = """def reward(prompts, completions, rows):
    return [0.5 if row["ties"] else len(text) + sum(map(ord, text)) / 1e6 for text, row in zip(completions, rows)]
"""


@pytest.mark.parametrize(
    "beta, passes, temperature, ties",
    [
        (0.0, 1, 1.0, [0, 0, 0, 1, 1, 1, 0, 0]),  # steps with no tie, with one tied group, and with only ties
        (0.0, 2, 1.0, [1, 0, 1, 1]),
        (0.3, 3, 0.8, [0, 0, 0, 1]),
    ],
)
def test_grpo_equals_trl_and_skips_tied_groups(train, tmp_path, monkeypatch, beta, passes, temperature, ties):
    model = make_model(tmp_path / "model")
    rows = [{"prompt": pair["prompt"], "ties": flag} for pair, flag in zip(make_pairs(8), ties, strict=False)]
    rollouts = []
    built_models = []
    rollout = Environment.rollout
    build_model = shard.build_model

    def record_rollout(*args):
        rollouts.append(rollout(*args))
        return rollouts[-1]

    def record_model(*args, **kwargs):
        built_models.append(build_model(*args, **kwargs))
        return built_models[-1]

    monkeypatch.setattr(Environment, "rollout", record_rollout)
    monkeypatch.setattr(shard, "build_model", record_model)
    common = {"beta": beta, "temperature": temperature, "epsilon": 0.05, "epsilon_high": 0.1, "weight_decay": 0.1}
    settings = {"model": model, "data": write_jsonl(tmp_path / "prompts.jsonl", rows), "config": REWARD_WITH_TIES}
    settings |= {"batch_size": 2, "num_samples": 3, "rollout_epochs": passes, "shuffle": False}
    rows_by_step, output_directories = train_on_one_and_two_ranks(train, monkeypatch, "grpo", **settings, **common)
    assert len(built_models) == (2 if beta else 1)
    trained_indices = {row.index for rows in rows_by_step for row in rows}
    assert trained_indices == {index for index, flag in enumerate(ties) if beta or not flag}

    trainer = train_with_grpo_trainer(model, rollouts, tmp_path / "trl", num_iterations=passes, **common)
    for output_directory in output_directories:
        lines = read_metrics(output_directory)
        for actual, expected in zip(lines, trainer.state.log_history[:-1], strict=True):
            names = ["loss", "grad_norm"]
            if beta:
                names.append("kl")
            if beta or actual["objective/ties"] == 0:  # TRL's also covers the tokens of tied groups
                names.append("entropy")
            for name in names:
                assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
            assert actual.get("clip_ratio", 0) == pytest.approx(expected["clip_ratio/region_mean"], abs=1e-5)
            if actual["grad_norm"]:
                assert actual["sampling/logp_gap"] < 1e-4
        assert passes == 1 or max(line.get("clip_ratio", 0) for line in lines) > 0.1
        for name, weight in AutoModelForCausalLM.from_pretrained(output_directory / "final").state_dict().items():
            assert (weight - trainer.model.state_dict()[name]).abs().mean() < 1e-6, name


def test_grpo_trains_only_the_tokens_sampled_after_a_prefill(train, tmp_path, monkeypatch):
    prompt = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "the cat"}]
    data = write_jsonl(tmp_path / "prefill.jsonl", [{"prompt": prompt}])
    trained_rows = []

    def record_rows(cfg, model, rows, *args, **kwargs):
        trained_rows.extend(rows)
        return engine.accumulate(cfg, model, rows, *args, **kwargs)

    monkeypatch.setattr(SCRIPTS["grpo"], "accumulate", record_rows)
    train("grpo", REWARD, data=data)
    tokenizer = AutoTokenizer.from_pretrained(train.defaults["model"])
    expected_ids = tokenizer.apply_chat_template(prompt, continue_final_message=True, return_dict=False)
    assert [ids[~loss_mask].tolist() for ids, loss_mask in get_sequences(trained_rows)] == [expected_ids] * 8


def test_distillation_equals_the_policy_gradient_and_lowers_the_kl(train, tiny, pairs, tmp_path, monkeypatch):
    teacher_directory = make_model(tmp_path / "teacher", "Mistral", seed=1, sliding_window=5, hidden_size=64)
    rows_by_step, outputs = train_on_one_and_two_ranks(train, monkeypatch, "distill", teacher=teacher_directory)
    teacher = AutoModelForCausalLM.from_pretrained(teacher_directory).requires_grad_(False)

    def compute_loss(rows, policy, _):
        logps, _ = compute_hf_token_logps(policy, get_sequences(rows))
        teacher_logps, _ = compute_hf_token_logps(teacher, get_sequences(rows))
        advantage = teacher_logps - logps.detach()
        return advantage.square().mean() / 2, -(advantage * logps).mean()

    assert_runs_match_hf_training(outputs, tiny, rows_by_step, compute_loss)
    lines = read_metrics(train("distill", teacher=teacher_directory, eval_data=pairs, epochs=8, num_samples=8, lr=1e-2))
    assert lines[-1]["eval/kl"] < 0.8 * lines[0]["eval/start/kl"]


def join_prompt_and_completion(prompt_row, completion_row):
    prompt_ids, prompt_mask = prompt_row.answers[0]
    completion_ids, completion_mask = completion_row.answers[0]
    prompt_length = np.flatnonzero(prompt_mask)[0]
    ids = np.concatenate([prompt_ids[:prompt_length], completion_ids[completion_mask]])
    return ids, np.arange(len(ids)) >= prompt_length


def test_kto_equals_plain_arithmetic(train, tiny, tmp_path, monkeypatch):
    labels = [True, False, "true", 0, 1, "FALSE", True, True, False]
    desirable_indices = (0, 2, 4, 6, 7)
    data_rows = []
    for pair, label in zip(make_pairs(9), labels, strict=True):
        data_rows.append({"prompt": pair["prompt"], "completion": pair["chosen"], "label": label})
    data = write_jsonl(tmp_path / "rows.jsonl", data_rows)
    settings = {"data": data, "undesirable_weight": 1.5, "epochs": 2, "batch_size": 5}
    rows_by_step, outputs = train_on_one_and_two_ranks(train, monkeypatch, "kto", **settings)

    def compute_loss(rows, policy, reference_model):
        def compute_log_ratio(prompt_row, completion_row):
            return compute_hf_log_ratio(policy, reference_model, join_prompt_and_completion(prompt_row, completion_row))

        mismatched = [compute_log_ratio(row, rows[index - 1]) for index, row in enumerate(rows)]
        kl = torch.stack(mismatched).mean().detach().clamp(min=0)
        losses = []
        for row in rows:
            gain = 0.1 * (compute_log_ratio(row, row) - kl)
            if row.index in desirable_indices:
                losses.append(1 - torch.sigmoid(gain))
            else:
                losses.append(1.5 * (1 - torch.sigmoid(-gain)))
        loss = torch.stack(losses).mean()
        return loss, loss

    assert_runs_match_hf_training(outputs, tiny, rows_by_step, compute_loss)
    assert max(line["kl"] for line in read_metrics(outputs[0])) > 0
    invalid_data = write_jsonl(tmp_path / "invalid.jsonl", [data_rows[0], data_rows[1] | {"label": "maybe"}])
    with pytest.raises(UserError, match="line 2: .*column label, not maybe"):
        train("kto", data=invalid_data)


def test_margin_loss_reads_its_column(train, tiny, tmp_path, monkeypatch):
    data_rows = [pair | {"margin": index / 4} for index, pair in enumerate(make_pairs(9))]
    data = write_jsonl(tmp_path / "rows.jsonl", data_rows)
    config = (ROOT / "examples/margin.py").read_text()
    rows_by_step, outputs = train_on_one_and_two_ranks(train, monkeypatch, "dpo", config=config, data=data)

    def compute_loss(rows, policy, reference_model):
        logits = []
        for row in rows:
            chosen, rejected = [compute_hf_log_ratio(policy, reference_model, sequence) for sequence in row.answers]
            logits.append(0.1 * (chosen - rejected) - row.index / 4)
        loss = -F.logsigmoid(torch.stack(logits)).mean()
        return loss, loss

    assert_runs_match_hf_training(outputs, tiny, rows_by_step, compute_loss)


def test_muon_beside_adamw_equals_torch_and_resumes(train, tiny, tmp_path, monkeypatch):
    # The two optimizers get different learning rates, which the schedule must scale separately.
    config = (ROOT / "examples/muon.py").read_text().replace("values(), cfg.lr", "values(), 3 * cfg.lr")
    settings = {"config": config, "lr_schedule": "linear", **CHECKPOINT_SETTINGS}
    rows_by_step, (one_rank, two_ranks) = train_on_one_and_two_ranks(train, monkeypatch, "sft", **settings)

    policy = AutoModelForCausalLM.from_pretrained(tiny)
    matrices = {parameter for parameter in policy.model.layers.parameters() if parameter.ndim == 2}
    others = [parameter for parameter in policy.parameters() if parameter not in matrices]
    optimizers = [
        torch.optim.Muon(list(matrices), lr=3e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0),
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6) for optimizer in optimizers]
    expected = []
    for rows in rows_by_step:
        logps, _ = compute_hf_token_logps(policy, get_sequences(rows))
        loss = -logps.mean()
        loss.backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()))
        for optimizer_or_scheduler in (*optimizers, *schedulers):
            optimizer_or_scheduler.step()
        policy.zero_grad()

    resumed_from_two = train("sft", out_dir=copy_interrupted_run(two_ranks, tmp_path / "from2"), **settings)
    for output_directory in (one_rank, two_ranks, resumed_from_two):  # Muon orthogonalises in bf16
        np.testing.assert_allclose(read_losses_and_norms(output_directory), expected, rtol=5e-3)
    assert_same_run(train("sft", out_dir=copy_interrupted_run(one_rank, tmp_path / "from1"), **settings), one_rank)


# An optimizer with state in its parameter groups, a Python integer per parameter, and a tuple of tensors.
STATEFUL_OPTIMIZER = """
class _Stateful(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for p in group["params"]:
                self.state[p]["n"] = self.state[p].get("n", 0) + 1
                (total,) = self.state[p].setdefault("sums", (torch.zeros_like(p),))
                p.data -= group["lr"] * total.add_(p.grad) / 20 * group["calls"] * self.state[p]["n"]
"""


def make_optimizer_config(class_name, parameters="parameters.values()"):
    function = f"def optimizer(parameters, cfg):\n    return {class_name}({parameters}, cfg.lr)\n"
    return f"import torch\n{STATEFUL_OPTIMIZER}\n{function}"


def test_any_optimizer_resumes_on_any_world_size(train, tmp_path):
    class_names = [f"torch.optim.{name}" for name in ("SGD", "RMSprop", "Adagrad", "NAdam", "ASGD", "Adamax")]
    jobs = [{"config": make_optimizer_config(name), **CHECKPOINT_SETTINGS} for name in (*class_names, "_Stateful")]
    expected_runs = [train("sft", **job) for job in jobs]
    two_rank_jobs = []
    for job, expected in zip(jobs, expected_runs, strict=True):
        two_rank_jobs.append(
            ("sft", job | {"out_dir": copy_interrupted_run(expected, tmp_path / f"two{expected.name}")})
        )

    for job, expected, two_ranks in zip(jobs, expected_runs, train.on_ranks(2, two_rank_jobs), strict=True):
        interrupted = copy_interrupted_run(expected, tmp_path / f"one{expected.name}")
        assert_same_run(train("sft", out_dir=interrupted, **job), expected)
        assert_same_run(two_ranks, expected, 1e-4)
        without_last_step = shutil.ignore_patterns("final", "step_000006")
        saved_by_two = shutil.copytree(two_ranks, tmp_path / f"back{expected.name}", ignore=without_last_step)
        assert_same_run(train("sft", out_dir=saved_by_two, **job), expected, 1e-4)


def test_adafactor_resumes_on_one_rank(train, tmp_path):
    job = {"config": make_optimizer_config("torch.optim.Adafactor"), **CHECKPOINT_SETTINGS}  # it cannot be sharded
    expected = train("sft", **job)
    assert_same_run(train("sft", out_dir=copy_interrupted_run(expected, tmp_path / "resumed"), **job), expected)


def test_optimizer_that_omits_a_parameter_is_refused(train):
    with pytest.raises(UserError, match="embed_tokens.weight is in 0 "):
        train("sft", make_optimizer_config("torch.optim.SGD", "[*parameters.values()][1:]"))


def test_global_generators_do_not_depend_on_the_cache(train):
    config = """import random, numpy, torch
def _draw():
    return random.random() + numpy.random.rand() + torch.rand(()).item()
def map_row(row):
    _draw()
    return row
def loss(pairs, cfg):
    return pairs.margin + _draw()
"""
    cold_cache_run = train("dpo", config)
    random.random()
    np.random.rand()
    torch.rand(())
    assert_same_run(train("dpo", config), cold_cache_run)


def test_script_outside_the_project_gets_its_section_and_plots(train, tmp_path, monkeypatch):
    source = (ROOT / "train_sft.py").read_text()
    source = source.replace('{"loss":', '{"mine": batch.labels.sum(), "loss":')
    source = source.replace('"sft"', '"mine"')
    source = source.replace("    lr: float", "    gain: float = 1.0\n    lr: float")
    (tmp_path / "train_mine.py").write_text(source)
    output_directory, args = train.args("mine = {'gain': 2.0}\ndpo = {'beta': 0.2}")
    subprocess.run([sys.executable, ROOT, "train_mine.py", *args], cwd=tmp_path, check=True)
    assert json.loads((output_directory / "config.json").read_text())["gain"] == 2
    train("sft", "mine = {'gain': 2.0}")  # a config beside that script still serves the other scripts

    panel_titles = []
    monkeypatch.setattr(DRAW_FUNCTION, lambda panels, path: panel_titles.extend(panels))
    plot.plot_runs([output_directory], output_directory / "curves.png")
    assert "mine" in panel_titles
    assert "tokens_per_s" not in panel_titles
