"""Rollouts: sample completions for prompts, score them, and summarise them. An online method trains on the Groups.

generate_groups -> Environment.score_groups -> the script's objective, group_metrics and rollouts.jsonl
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from batch import Batch, answer_logps
from configurator import Config, RolloutShape, Sampling, Training, setting
from data import Dataset
from engine import Metrics, evaluate
from episode import Episode, EpisodeRequest, MultiTurn, sample_episodes
from errors import UserError
from formats.chat import ChatRenderer
from judge import compute_win_rates, make_judge
from model import Transformer
from ops import distributed
from packing import Row, Step, count_row_tokens, in_batches, plan_steps
from reference import Reference
from reward import Rewards, Sample, Scoring

EVALUATION_ROLLOUT = 0  # training rollouts are numbered from 1


class Online(Training, MultiTurn):
    """The settings of a script that trains on its own samples."""

    help_title = "Rollouts"
    rows = "prompts"
    num_samples: int = setting(2, "completions sampled per prompt", gt=0)
    episodes: int | None = setting(
        None, "total number of prompts to train on; replaces epochs. Unrelated to run_episode", gt=0
    )
    rollout_batches: int = setting(1, "batches sampled at once, before any of them is trained on", gt=0)
    rollout_epochs: int = setting(1, "passes over each rollout", gt=0)
    log_rollouts: int = setting(
        1, "prompts of each step whose samples are written to rollouts.jsonl", affects_fingerprint=False, ge=0
    )

    def get_rollout_shape(self) -> RolloutShape:
        """A Group is one Row. A script that splits its groups with `pick` can declare less."""
        return RolloutShape(self.num_samples, completions_per_row=self.num_samples)

    def get_rollout_records(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        records = []
        for row in rows[: self.log_rollouts]:
            if isinstance(row, Group):
                records += row.to_records()
        return records

    def get_headline_metrics(self) -> list[str]:
        return [*super().get_headline_metrics(), "objective/kl", "entropy", "kl", "completions/mean_length"]

    def plan(self, n_rows: int) -> list[Step]:
        prompt_count = self.episodes or self.epochs * n_rows
        return plan_steps(
            n_rows,
            self.seed,
            self.shuffle,
            prompt_count,
            self.batch_size,
            self.max_steps,
            self.rollout_batches,
            self.rollout_epochs,
        )


class Compared(Scoring, Online):
    """The settings of a script that learns from how a prompt's samples score against each other."""

    def check(self) -> None:
        super().check()
        if self.num_samples < 2 or self.temperature == 0 or self.top_k == 1:
            raise UserError("with num_samples=1, temperature=0 or top_k=1, a prompt has no samples that differ.")


@dataclass
class Scores:
    """The result of scoring one prompt's samples. Each array is [samples], with NaN where there is no score."""

    total: np.ndarray  # the weighted sum of the rewards, or the judge's win rate
    rewards: dict[str, np.ndarray] = field(default_factory=dict)
    skipped_pair_count: int | None = None


@dataclass
class Group(Row):
    """One prompt's samples. Each of `answers` is the prompt, followed by the sampled token ids as targets.

    A sample has one sequence, unless it is an episode whose history does not just extend its sampled tokens. `values`
    holds "sampler_logps", and after scoring "score", for each sequence. Each list and array below is [samples].
    """

    episodes: list[Episode] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    has_eos: Any = None  # whether it ended with a stop token or a stop string, and not at max_new_tokens
    scores: Any = None  # after missing_eos_penalty; None until the group is scored
    is_scored: Any = None  # False where every reward returned None
    rewards: dict[str, np.ndarray] = field(default_factory=dict)  # by name, unweighted; NaN where one returned None
    skipped_pair_count: int | None = None  # pairs on which the judge gave no verdict; None without a judge

    @property
    def is_tied(self) -> bool:
        """Whether all samples have the same score, so that none has an advantage."""
        return bool(self.scores.min() == self.scores.max())

    @property
    def lengths(self) -> np.ndarray:
        """The sampled tokens of each sample, over all of its turns."""
        return np.array([sum(map(len, episode.sampler_logps)) for episode in self.episodes])

    @property
    def sample_indices(self) -> np.ndarray:
        """[sequences]: the sample to which each of `answers` belongs."""
        return np.repeat(np.arange(len(self.episodes)), [len(episode.sequences) for episode in self.episodes])

    @property
    def reported_scores(self) -> np.ndarray:
        """`scores`, with NaN for the samples that no reward scored."""
        return np.where(self.is_scored, self.scores, np.nan)

    def set_scores(self, result: Scores, missing_eos_penalty: float) -> None:
        """A sample with no score gets the mean of the others, which gives it no advantage under any mean baseline."""
        scores = np.where(self.has_eos, result.total, result.total - missing_eos_penalty)
        self.is_scored = ~np.isnan(scores)
        known = scores[self.is_scored]
        # The clip keeps a tie exact: in floating point, the mean of equal numbers can differ from them.
        scores[~self.is_scored] = known.mean().clip(known.min(), known.max()) if len(known) else 0.0
        self.scores = scores
        self.values["score"] = scores[self.sample_indices]
        self.rewards = result.rewards
        self.skipped_pair_count = result.skipped_pair_count

    def split_by_sample(self, max_tokens: float = math.inf) -> list[Row]:
        """One row per sample, or several if its sequences branch into a prefix tree of more than `max_tokens`."""
        sample_indices = self.sample_indices
        rows = []
        start = 0
        for stop in range(1, len(self.answers) + 1):
            ends_sample = stop == len(self.answers) or sample_indices[stop] != sample_indices[start]
            if ends_sample or count_row_tokens([self.pick(*range(start, stop + 1))]) > max_tokens:
                rows.append(self.pick(*range(start, stop)))
                start = stop
        return rows

    def to_records(self) -> list[dict[str, Any]]:
        """A line of rollouts.jsonl for each sample."""
        records = []
        for index, episode in enumerate(self.episodes):
            record = {
                "row": self.index,
                "messages": episode.messages,
                "completion": episode.reply,
                "rewards": {name: to_json_number(values[index]) for name, values in self.rewards.items()},
                "score": None if self.scores is None else to_json_number(self.reported_scores[index]),
                "finish_reason": episode.finish_reason,
            }
            if episode.rewritten_conversations:
                record["rewritten_conversations"] = episode.rewritten_conversations
            records.append(record)
        return records

    def to_preview(self) -> dict[str, Any]:
        """The first sample, in the form that an evaluation prints and writes to samples.jsonl."""
        user_messages = [message["content"] for message in self.record["prompt"] if message["role"] == "user"]
        later_messages = self.episodes[0].messages[len(self.record["prompt"]) :]  # of a multi-turn episode
        lines = [f"[{message['role']}] {message['content']}" for message in later_messages]
        preview = {"prompt": user_messages[-1] if user_messages else "", "answer": "\n".join([*lines, self.texts[0]])}
        if self.scores is not None and self.is_scored[0]:
            preview["score"] = float(self.scores[0])
        return preview


def to_json_number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def make_group(row: Row, episodes: list[Episode]) -> Group:
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    # The row's one sequence was the prompt alone. Its values now belong to every sampled sequence.
    values = {name: [entries[0]] * len(sequences) for name, entries in row.values.items()}
    values["sampler_logps"] = [logps for episode in episodes for logps in episode.sampler_logps]
    texts = [episode.reply for episode in episodes]
    has_eos = np.array([episode.finish_reason == "stop" for episode in episodes])
    return Group(row.index, sequences, values, row.record, episodes=episodes, texts=texts, has_eos=has_eos)


def generate_groups(
    cfg: Sampling, model: Transformer, chat: ChatRenderer, rows: Sequence[Row], number: int, sample_indices: range
) -> tuple[list[Group], int]:
    """A Group for each row, the same on every rank, and the number of tokens that were prefilled.

    A sample's random numbers follow from the seed, the rollout's `number`, the row's position and the sample's index.
    """
    requests = []
    for position, row in enumerate(rows):
        requests += [EpisodeRequest(row, (number, position, index)) for index in sample_indices]
    episodes, prefill_token_count = sample_episodes(cfg, model, chat, requests)
    episodes_by_row = in_batches(episodes, len(sample_indices))
    groups = [make_group(row, row_episodes) for row, row_episodes in zip(rows, episodes_by_row, strict=True)]
    return groups, prefill_token_count


def sample_groups(
    cfg: Sampling, model: Transformer, chat: ChatRenderer, rows: Sequence[Row], number: int, n: int
) -> list[Group]:
    """`n` completions for each row's prompt, without scores. The rollout's `number` selects the random streams."""
    groups, _ = generate_groups(cfg, model, chat, rows, number, range(n))
    return groups


def sample_evaluation_groups(
    cfg: Scoring, model: Transformer, chat: ChatRenderer, rows: Sequence[Row], step: int = 0
) -> list[Group]:
    """`eval_samples` completions for each prompt at `eval_temperature`, with other random numbers at each `step`."""
    cfg = cfg.replace(temperature=cfg.get_evaluation_temperature())
    sample_indices = range(step * cfg.eval_samples, (step + 1) * cfg.eval_samples)
    groups, _ = generate_groups(cfg, model, chat, rows, EVALUATION_ROLLOUT, sample_indices)
    return groups


def get_sample_scores(groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """Metric name -> [prompts, samples], for the total score and each reward. NaN where there is no score."""
    scores = {"objective/scores": np.stack([group.reported_scores for group in groups])}
    for name in groups[0].rewards:
        scores[f"rewards/{name}/mean"] = np.stack([group.rewards[name] for group in groups])
    return scores


def get_best_scores(groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """Metric name -> [prompts, 1]: the best of each prompt's K samples, if K > 1. For a 0/1 reward, that is pass@K."""
    sample_count = len(groups[0].texts)
    if sample_count == 1:
        return {}
    best_scores = {}
    for name, scores in get_sample_scores(groups).items():
        prefix, _, _ = name.rpartition("/")
        best_scores[f"{prefix}/pass@{sample_count}"] = np.fmax.reduce(scores, axis=1, keepdims=True)  # skips NaN
    return best_scores


def get_episode_statistics(cfg: Config, groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """Metric name -> [prompts, samples]. Empty without run_episode."""
    if not cfg.runs_episodes():
        return {}
    return {
        "episodes/mean_turns": np.array([[episode.turn_count for episode in group.episodes] for group in groups]),
        "episodes/truncated": np.array([[episode.is_truncated for episode in group.episodes] for group in groups]),
    }


def compute_means(values_by_name: dict[str, np.ndarray]) -> Metrics:
    """The mean of the values that are not NaN. A metric with no such value is omitted."""
    return {name: float(np.nanmean(values)) for name, values in values_by_name.items() if not np.isnan(values).all()}


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """The completions' statistics, and their scores' if they have been scored."""
    metrics = {
        "completions/mean_length": float(np.mean([group.lengths for group in groups])),
        "completions/eos_share": float(np.mean([group.has_eos for group in groups])),
    }
    if groups[0].scores is None:
        return metrics
    sample_scores = get_sample_scores(groups)
    metrics |= compute_means(sample_scores)
    for name in groups[0].rewards:
        values = sample_scores[f"rewards/{name}/mean"]
        values = values[~np.isnan(values)]
        if len(values):
            metrics[f"rewards/{name}/std"] = float(np.std(values - values[0]))  # exactly 0 for a constant
    if len(groups[0].scores) > 1:
        metrics["objective/ties"] = float(np.mean([group.is_tied for group in groups]))
    unscored_count = sum(np.count_nonzero(~group.is_scored) for group in groups)
    if unscored_count:
        metrics["objective/unscored"] = int(unscored_count)
    if groups[0].skipped_pair_count is not None:
        metrics["judge/skipped"] = sum(group.skipped_pair_count or 0 for group in groups)
    return metrics


def total_kl(cfg: Config, model: Transformer, reference: Reference, rows: Sequence[Row]) -> float:
    """The policy's log-prob minus the reference's, summed over the rows' completions."""
    rows = [row for row in rows if row.answers]  # an episode may end before its first turn
    if not rows:
        return 0.0

    def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
        return {"kl": (answer_logps(model, batch) - reference(batch)).sum()}

    return evaluate(cfg, model, rows, objective, lambda rows: 1)["kl"]


class Environment:
    """Samples completions and scores them with the rewards or the judge."""

    def __init__(self, cfg: Scoring, chat: ChatRenderer, is_raw: bool) -> None:
        """`is_raw`: the policy continues plain text, with no chat template."""
        self.cfg = cfg
        self.chat = chat
        self.rewards = Rewards(cfg, is_raw)
        self.judge = make_judge(cfg) if cfg.judge else None
        self.costs: Metrics = {}  # of the rollouts since the last call of `metrics`

    def rollout(self, model: Transformer, data: Dataset, indices: Any, number: int, n: int) -> list[Group]:
        """`n` scored completions for each of these rows. The rollout's `number` selects the random streams."""
        start_time = time.perf_counter()
        groups, prefill_token_count = generate_groups(self.cfg, model, self.chat, data.take(indices), number, range(n))
        generated_time = time.perf_counter()
        self.score_groups(groups)
        costs = {
            "time/generate": generated_time - start_time,
            "time/score": time.perf_counter() - generated_time,
            "sampling/prefill_tokens": prefill_token_count,
        }
        self.costs = {name: self.costs.get(name, 0) + cost for name, cost in costs.items()}
        return groups

    def score_groups(self, groups: list[Group], baseline_completions: list[list[str]] | None = None) -> None:
        """Each rank scores its share of the groups, and all get every score. If one rank raises, all do.

        A judge compares each sample with its entry in `baseline_completions`, or else with its group's other samples.
        """
        rank = distributed.get_rank()
        world_size = distributed.world_size()

        episode_reward_names = {name for group in groups for episode in group.episodes for name in episode.rewards}

        def score_local_groups() -> list[Scores]:
            local_groups = groups[rank::world_size]
            if not local_groups:
                return []
            if not self.judge:
                return self.score_with_rewards(local_groups, sorted(episode_reward_names))
            if baseline_completions is None:
                return self.judge_within_groups(local_groups)
            return self.judge_against_baselines(local_groups, baseline_completions[rank::world_size])

        for source_rank, results in enumerate(distributed.run_on_all_ranks(score_local_groups)):
            for group, result in zip(groups[source_rank::world_size], results, strict=True):
                group.set_scores(result, self.cfg.missing_eos_penalty)

    def score_with_rewards(self, groups: list[Group], episode_reward_names: list[str]) -> list[Scores]:
        """A reward function scores an episode's last turn. An episode that max_len truncated scores 0."""
        episodes = [episode for group in groups for episode in group.episodes]
        records = [group.record for group in groups for _ in group.episodes]
        samples = {}
        for index, (episode, record) in enumerate(zip(episodes, records, strict=True)):
            if episode.completion and not episode.is_truncated:
                token_ids = episode.completion.token_ids.tolist()
                samples[index] = Sample(record | {"prompt": episode.messages}, episode.reply, token_ids)

        rewards = {}
        for name, scores in self.rewards.score_samples(list(samples.values())).items():
            rewards[name] = np.full(len(episodes), np.nan)
            rewards[name][list(samples)] = scores
        for name in episode_reward_names:
            if name in rewards:
                raise UserError(f"run_episode returned a score named {name}, and a reward has that name too.")
            rewards[name] = np.array([episode.rewards.get(name, np.nan) for episode in episodes])
        is_truncated = [episode.is_truncated for episode in episodes]
        for values in rewards.values():  # not NaN, or a policy that never finishes would seem to score well
            values[is_truncated] = 0.0
        totals = np.where(is_truncated, 0.0, self.rewards.compute_weighted_sum(rewards))

        results = []
        for indices in np.arange(len(episodes)).reshape(len(groups), -1):
            results.append(Scores(totals[indices], {name: values[indices] for name, values in rewards.items()}))
        return results

    def run_judge(self, groups: list[Group], candidates: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        """`compute_win_rates` for the completions in `candidates[i]`, which answer the prompt of `groups[i]`."""
        assert self.judge
        prompts = [group.record["prompt"] for group in groups]
        rows = [group.record["row"] for group in groups]
        return compute_win_rates(self.judge, prompts, candidates, rows)

    def judge_within_groups(self, groups: list[Group]) -> list[Scores]:
        win_rates, skipped = self.run_judge(groups, [group.texts for group in groups])
        return [Scores(rates, skipped_pair_count=int(count)) for rates, count in zip(win_rates, skipped, strict=True)]

    def judge_against_baselines(self, groups: list[Group], baseline_completions: list[list[str]]) -> list[Scores]:
        repeated_groups = []
        pairs = []
        for group, baselines in zip(groups, baseline_completions, strict=True):
            repeated_groups += [group] * len(group.texts)
            pairs += [[text, baseline] for text, baseline in zip(group.texts, baselines, strict=True)]
        pair_win_rates, pair_skipped = self.run_judge(repeated_groups, pairs)
        win_rates = pair_win_rates[:, 0].reshape(len(groups), -1)
        skipped = pair_skipped.reshape(len(groups), -1).sum(axis=1)
        return [Scores(rates, skipped_pair_count=int(count)) for rates, count in zip(win_rates, skipped, strict=True)]

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """A step's metrics. A rollout's costs go to the first step that trains on it, and are 0 in the others."""
        metrics = group_metrics(groups) | self.costs | {"prompts": len(groups)}
        metrics |= compute_means(get_episode_statistics(self.cfg, groups))
        self.costs = dict.fromkeys(self.costs, 0)
        return metrics

    def evaluate(
        self, model: Transformer, data: Dataset, reference: Reference | None, notes: dict[str, Any], step: int = 0
    ) -> dict[str, Any]:
        """The held-out metrics, and under "samples" a few completions to print. `step` selects the random streams.

        A judge compares each sample with the starting model's completion, kept in `notes`, so the score is a win rate.
        """
        groups = sample_evaluation_groups(self.cfg, model, self.chat, data.take(), step)
        first_completions = notes.setdefault("first_answers", [group.texts[0] for group in groups])
        if self.judge and len(first_completions) != len(groups):
            raise UserError(
                f"the judge compares with the starting model's completions of {len(first_completions)} held-out "
                f"rows, but there are now {len(groups)}. Those rows cannot change."
            )
        self.score_groups(groups, [[text] * self.cfg.eval_samples for text in first_completions])
        metrics = group_metrics(groups) | compute_means(
            get_best_scores(groups) | get_episode_statistics(self.cfg, groups)
        )
        if reference:
            sample_count = len(groups) * self.cfg.eval_samples
            metrics["objective/kl"] = total_kl(self.cfg, model, reference, groups) / sample_count
        return metrics | {"samples": [group.to_preview() for group in groups[: self.cfg.show_samples]]}
