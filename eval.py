"""Measure a model without training it. The last line is one JSON object, with the training metrics' names.

python eval.py --model=out/sft/final --data=chats.jsonl                                # loss
python eval.py --model=out/dpo/final --data=pairs.jsonl --ref_model=out/sft/final      # accuracy and margins
python eval.py --model=out/reward_model/final --data=pairs.jsonl                       # a reward model's accuracy
python eval.py config/sums.py --model=out/grpo/final --eval_samples=16                 # avg@16 and pass@16

With --reward or --judge, --ref_model is a baseline, and the win rate is against it. With eval_data or eval_fraction,
the rows are those that training holds out.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import torch

import shard
from batch import Batch, answer_logps, answer_scores
from configurator import Args, RowKind, get_cli_args, load_config
from data import Dataset, describe_datasets, load_chat, load_data
from engine import EVALUATION_ROWS, ForwardFn, attach
from errors import Result, UserError
from formats.cache import detect_row_kind
from loss import REFERENCE_FREE, Preference, preference_sums
from ops import distributed
from ops.hardware import get_hardware
from packing import Row, in_batches
from pretrained.weights import PretrainedWeights, read_config
from reference import open_language_model, other_weights
from reward import Scoring
from rollout import (
    Environment,
    Group,
    get_best_scores,
    get_episode_statistics,
    get_sample_scores,
    sample_evaluation_groups,
)
from run.log import print_rank0
from run.memory_plan import resolve_auto_settings
from run.report import format_side_by_side

Z_95 = 1.96
PREFERENCE_SETTINGS = ("loss", "beta", "label_smoothing", "simpo_gamma", "sft_weight")
SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "stop", "missing_eos_penalty", "eval_samples", "eval_temperature")


class Settings(Preference, Scoring):
    section = "eval"
    supports_episodes = True
    unused = ("ref_mem_strategy",)  # only one model is loaded at a time

    def samples_completions(self) -> bool:
        return bool(self.reward or self.judge or self.run_episode)

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not self.samples_completions():
            return ignored | dict.fromkeys(SAMPLING_SETTINGS, "there is no reward or judge")
        if self.eval_temperature is not None:
            ignored["temperature"] = "eval_temperature is set"
        return ignored | dict.fromkeys(PREFERENCE_SETTINGS, "a reward or a judge is set")

    def check(self) -> None:
        super().check()
        if self.judge and (self.reward or not self.ref_model):
            raise UserError("a judge compares two models. It needs ref_model, and no reward.")


class Measurement(NamedTuple):
    """One metric on every row. Its value is totals.sum() / counts.sum()."""

    totals: np.ndarray  # [rows]
    counts: np.ndarray  # [rows]: the number of tokens or samples in each total
    is_proportion: bool = False


Measurements = dict[str, Measurement]


def make_measurement(values: np.ndarray, is_proportion: bool = False) -> Measurement:
    """`values` is [rows] or [rows, samples], with NaN where there is no value."""
    values = np.asarray(values, np.float64).reshape(len(values), -1)
    return Measurement(np.nansum(values, axis=1), np.count_nonzero(~np.isnan(values), axis=1), is_proportion)


def measure_scores(scores: np.ndarray) -> Measurement:
    """A reward that only takes the values 0 and 1 is a proportion."""
    is_binary = np.isin(scores[~np.isnan(scores)], (0, 1)).all()
    return make_measurement(scores, is_proportion=bool(is_binary))


def measure_wins(margins: np.ndarray) -> Measurement:
    """The proportion of positive margins. A tie counts as half."""
    return make_measurement((np.sign(margins) + 1) / 2, is_proportion=True)


def load_evaluation_data(cfg: Settings, kind: RowKind) -> Dataset:
    """The held-out rows if the settings define any, and otherwise all rows."""
    data, held_out = load_data(cfg, load_chat(cfg), kind)
    print_rank0(describe_datasets(cfg, data, held_out))
    if held_out:
        print_rank0("evaluating the held-out rows")
        data = held_out
    data.check_kept(cfg)
    return data


def run_model(cfg: Settings, weights: PretrainedWeights, name: str, forward: ForwardFn, rows: list[Row]) -> np.ndarray:
    """[rows, completions]: the result of `forward`, which is also stored as the rows' `values[name]`."""
    attach(cfg, shard.build_model(cfg, weights), name, forward, *in_batches(rows, EVALUATION_ROWS))
    values = np.array([row.values[name] for row in rows], np.float64)
    if not np.isfinite(values).all():
        raise UserError(f"the outputs of {weights.directory} are not finite.")
    return values


def count_first_targets(rows: list[Row]) -> np.ndarray:
    """[rows]: the target tokens of each row's first sequence, which in a pair is the chosen one."""
    return np.array([row.answers[0].is_target.sum() for row in rows])


def evaluate_dialogues(cfg: Settings, weights: PretrainedWeights) -> tuple[Dataset, Measurements]:
    data = load_evaluation_data(cfg, "dialogues")
    rows = data.take()
    logps = run_model(cfg, weights, "logps", answer_logps, rows)
    return data, {"loss": Measurement(-logps[:, 0], count_first_targets(rows))}


def evaluate_reward_model(cfg: Settings, weights: PretrainedWeights) -> tuple[Dataset, Measurements]:
    data = load_evaluation_data(cfg, "pairs")
    scores = run_model(cfg, weights, "score", answer_scores, data.take())
    margins = scores[:, 0] - scores[:, 1]
    losses = np.logaddexp(0, -margins)
    return data, {
        "loss": make_measurement(losses),
        "accuracy": measure_wins(margins),
        "margin": make_measurement(margins),
    }


def evaluate_pairs(cfg: Settings, weights: PretrainedWeights) -> tuple[Dataset, Measurements]:
    data = load_evaluation_data(cfg, "pairs")
    rows = data.take()
    if cfg.ref_model:
        run_model(cfg, other_weights(cfg, cfg.ref_model), "reference", answer_logps, rows)
    run_model(cfg, weights, "logps", answer_logps, rows)
    mean_length = float(count_first_targets(rows).mean())
    sums_by_row = []
    for row in rows:
        batch = Batch([row], torch.device("cpu"), mean_length)
        reference_logps = batch.per_answer("reference") if cfg.ref_model else 0.0
        sums_by_row.append(preference_sums(cfg, batch, batch.per_answer("logps"), reference_logps))
    measurements = {}
    for name in sums_by_row[0]:
        values = np.array([sums[name].item() for sums in sums_by_row])
        measurements[name] = make_measurement(values, is_proportion=name == "rewards/accuracies")
    return data, measurements


def sample_baseline(cfg: Settings, data: Dataset) -> tuple[Dataset, list[Group]]:
    """The rows of `data` that also fit ref_model's own tokenizer and template, and its completions of them."""
    baseline_cfg = cfg.replace(model=cfg.ref_model)
    chat = load_chat(baseline_cfg)
    baseline_data, baseline_held_out = load_data(baseline_cfg, chat, "prompts")
    rows_by_location = {row.record["where"]: row for row in (baseline_held_out or baseline_data).take()}
    data = data.subset(np.array([row.record["where"] in rows_by_location for row in data.take()]))
    rows = [rows_by_location[row.record["where"]] for row in data.take()]
    model = shard.build_model(baseline_cfg, open_language_model(baseline_cfg, cfg.ref_model))
    return data, sample_evaluation_groups(baseline_cfg, model, chat, rows)


def evaluate_samples(cfg: Settings) -> tuple[Dataset, Measurements]:
    """`eval_samples` completions per prompt from the model, and with the same random numbers from any ref_model."""
    weights = open_language_model(cfg, cfg.model)
    data = load_evaluation_data(cfg, "prompts")
    cfg.check_rows(data[index] for index in range(len(data)))
    chat = load_chat(cfg)
    environment = Environment(cfg, chat, is_raw=not data.metadata["templated"])
    baselines: list[Group] = []
    if cfg.ref_model:
        data, baselines = sample_baseline(cfg, data)
        if not cfg.judge:
            environment.score_groups(baselines)
    groups = sample_evaluation_groups(cfg, shard.build_model(cfg, weights), chat, data.take())
    environment.score_groups(groups, [group.texts for group in baselines])

    measurements = measure_groups(groups)
    for name, values in get_episode_statistics(cfg, groups).items():
        measurements[name] = make_measurement(values, is_proportion=values.dtype == bool)
    if cfg.judge:
        measurements |= measure_judged_wins(cfg, groups)
    elif baselines:
        baseline_scores = get_sample_scores(baselines)["objective/scores"]
        measurements["ref_model/scores"] = measure_scores(baseline_scores)
        measurements["win_rate"] = measure_wins(get_sample_scores(groups)["objective/scores"] - baseline_scores)

    previews = {}
    if baselines:
        previews["ref_model"] = [group.to_preview() for group in baselines[: cfg.show_samples]]
    previews["model"] = [group.to_preview() for group in groups[: cfg.show_samples]]
    print_rank0(format_side_by_side(previews))
    return data, measurements


def measure_groups(groups: list[Group]) -> Measurements:
    scores_by_name = get_sample_scores(groups) | get_best_scores(groups)
    measurements = {name: measure_scores(scores) for name, scores in scores_by_name.items()}
    is_unscored = np.array([~group.is_scored for group in groups])
    if is_unscored.any():
        measurements["objective/unscored_share"] = make_measurement(is_unscored, is_proportion=True)
    has_eos = np.array([group.has_eos for group in groups])
    measurements["completions/eos_share"] = make_measurement(has_eos, is_proportion=True)
    measurements["completions/mean_length"] = make_measurement(np.array([group.lengths for group in groups]))
    return measurements


def measure_judged_wins(cfg: Settings, groups: list[Group]) -> Measurements:
    skipped_counts = np.array([group.skipped_pair_count for group in groups])
    skipped = Measurement(skipped_counts, np.full(len(groups), cfg.eval_samples), is_proportion=True)
    if skipped.totals.sum() > skipped.counts.sum() / 2:
        raise UserError("the judge gave no verdict on most prompts, so there is no win rate. It must reply A or B.")
    # The win rate is the score without missing_eos_penalty.
    wins = [np.where(group.has_eos, group.scores, group.scores + cfg.missing_eos_penalty) for group in groups]
    return {"win_rate": make_measurement(np.array(wins), is_proportion=True), "judge/skipped": skipped}


def compute_interval(measurement: Measurement, prompt_keys: np.ndarray) -> tuple[float, list[float] | None]:
    """The mean, and its 95% confidence interval over the choice of prompts.

    A prompt's samples, and rows that repeat a prompt, are not independent, so they form one cluster.
    """
    _, cluster_indices = np.unique(prompt_keys, return_inverse=True)
    totals = np.bincount(cluster_indices, measurement.totals)
    counts = np.bincount(cluster_indices, measurement.counts)
    prompt_count = np.count_nonzero(counts)
    mean = float(totals.sum() / counts.sum())
    variance_of_mean = np.square(totals - mean * counts).sum() / counts.sum() ** 2
    if measurement.is_proportion:
        # The effective sample size: the number of independent trials that would give the observed variance.
        trial_count = float(prompt_count)
        if prompt_count > 1 and variance_of_mean > 0 and 0 < mean < 1:
            trial_count = min(mean * (1 - mean) / variance_of_mean, counts.sum())
        return mean, compute_wilson_interval(mean, trial_count)
    if prompt_count < 2:
        return mean, None
    half_width = Z_95 * float(np.sqrt(variance_of_mean * prompt_count / (prompt_count - 1)))
    return mean, [mean - half_width, mean + half_width]


def compute_wilson_interval(proportion: float, trial_count: float) -> list[float]:
    correction = Z_95**2 / trial_count
    center = proportion + correction / 2
    half_width = np.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    bounds = np.array([center - half_width, center + half_width]) / (1 + correction)
    return bounds.clip(0, 1).tolist()


def evaluate_model(cfg: Settings) -> tuple[Dataset, Measurements]:
    """Select the evaluation from the settings, the model's head and the layout of the data."""
    read_config(cfg.model)  # refuses an unsupported model before the data is read
    has_pairs = not cfg.samples_completions() and detect_row_kind(cfg) == "pairs"
    weights = PretrainedWeights(cfg.model, cfg.seed)
    if weights.is_random:
        raise UserError(f"{cfg.model} has no weights.")
    cfg = resolve_auto_settings(cfg, weights.arch, get_hardware())
    if cfg.samples_completions():
        return evaluate_samples(cfg)
    if cfg.ref_model and (weights.arch.scalar_head or not has_pairs):
        raise UserError("ref_model would be ignored. It needs a language model on pairs, or a reward or a judge.")
    if weights.arch.scalar_head:
        return evaluate_reward_model(cfg, weights)
    if has_pairs and (cfg.ref_model or cfg.loss in REFERENCE_FREE):
        return evaluate_pairs(cfg, weights)
    if has_pairs:
        print_rank0("with no ref_model, this is the loss on the chosen completions. Name one for accuracy and margins.")
    return evaluate_dialogues(cfg, weights)


def main(args: Args | None = None) -> Result:
    cfg = load_config(Settings, get_cli_args() if args is None else args, __file__)
    distributed.init_distributed()
    data, measurements = evaluate_model(cfg)
    metrics: dict[str, Any] = {}
    intervals = {}
    name_width = max(map(len, measurements))
    for name, measurement in measurements.items():
        if not measurement.counts.any():
            print_rank0(f"{name:<{name_width}}  no sample was scored")
            continue
        mean, interval = compute_interval(measurement, data.prompt_keys)
        metrics[name] = mean
        intervals[name] = interval
        interval_text = f"   95%: {interval[0]:.4f} to {interval[1]:.4f}" if interval else ""
        print_rank0(f"{name:<{name_width}}{mean:11.4f}{interval_text}")
    metrics |= {"rows": len(data), "intervals": intervals}
    print_rank0(json.dumps(metrics))
    return Result(None, metrics)


if __name__ == "__main__":
    main()
