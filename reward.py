"""Scores for sampled completions: a weighted sum of reward functions and reward models.

A reward function has one of two signatures, may be `async`, and returns a number or None for each completion:

    fn(prompts, completions, rows)              message lists, strings and the dataset's rows, by position
    fn(completions, answer, **kwargs)           TRL's: by keyword, with a list for each column of the dataset
"""

import asyncio
import inspect
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from configurator import Function, setting
from episode import MultiTurn
from errors import UserError
from formats.messages import make_message
from packing import Row
from reward_model import load_reward_model

RewardSource = str | Function  # a model's name, or a function
POSITIONAL_ARGUMENTS = ("prompts", "completions", "rows")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")  # passed in addition to the dataset's columns
SIGNATURE_HINT = "It must be fn(prompts, completions, rows), or as in TRL fn(completions, COLUMN, ..., **kwargs)."


class Scoring(MultiTurn):
    """The settings of a script that scores the completions that it samples."""

    help_title = "Rewards and judges"
    reward: RewardSource | list[RewardSource] | dict[RewardSource, float] | None = setting(
        None, "model name[:label], fn(prompts, completions, rows), a TRL reward function, a list, or {reward: weight}"
    )
    missing_eos_penalty: float = setting(0.0, "subtracted from the score of a completion cut at max_new_tokens", ge=0)
    eval_samples: int = setting(1, "completions per evaluation prompt; above 1 gives avg@K and pass@K", gt=0)
    eval_temperature: float | None = setting(None, "sampling temperature in evaluation; default: temperature", ge=0)
    judge: str | Function | None = setting(None, "OpenAI-compatible base URL, or fn(prompts, pairs, rows) -> winners")
    judge_model: str = setting("", "the model that the judge's endpoint should use")
    judge_key_env: str = setting("", "the environment variable that holds the judge's key", affects_fingerprint=False)
    judge_concurrency: int = setting(16, "concurrent judge requests per rank", affects_fingerprint=False, gt=0)
    judge_timeout: float = setting(60.0, "seconds before a judge request is retried", affects_fingerprint=False, gt=0)

    def get_weighted_rewards(self) -> dict[str, tuple[RewardSource, float]]:
        """Name -> (source, weight). A repeated name gets a suffix: _2, _3 and so on."""
        if isinstance(self.reward, dict):
            weighted = list(self.reward.items())
        elif isinstance(self.reward, list):
            weighted = [(source, 1.0) for source in self.reward]
        else:
            weighted = [(self.reward, 1.0)] if self.reward else []
        rewards: dict[str, tuple[RewardSource, float]] = {}
        for source, weight in weighted:
            name = get_source_name(source)
            suffix = 2
            while name in rewards:
                name = f"{get_source_name(source)}_{suffix}"
                suffix += 1
            rewards[name] = (source, weight)
        return rewards

    def get_reward_functions(self) -> dict[str, Function]:
        return {name: source for name, (source, _) in self.get_weighted_rewards().items() if callable(source)}

    def get_evaluation_temperature(self) -> float:
        return self.temperature if self.eval_temperature is None else self.eval_temperature

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not isinstance(self.judge, str):
            endpoint_settings = ["judge_model", "judge_key_env", "judge_concurrency", "judge_timeout"]
            ignored |= dict.fromkeys(endpoint_settings, "judge is not a URL")
        return ignored

    def get_headline_metrics(self) -> list[str]:
        return ["objective/scores", "objective/pass@*", "rewards/*/mean", *super().get_headline_metrics()]

    def get_closing_warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
        warnings = super().get_closing_warnings(history)
        names = dict.fromkeys(self.get_weighted_rewards())
        for metrics in history:  # an episode's rewards are known only from what it returned
            logged_names = [re.fullmatch("rewards/(.+)/std", metric) for metric in metrics]
            names |= dict.fromkeys(match[1] for match in logged_names if match)
        for name in names:
            steps = [metrics for metrics in history if f"rewards/{name}/std" in metrics]
            if steps and all(metrics[f"rewards/{name}/std"] == 0 for metrics in steps):
                value = steps[-1][f"rewards/{name}/mean"]
                warnings.append(
                    f"reward {name} never varied within a step, so it gave no gradient. Its last value was {value:g}."
                )
            elif history and not steps:
                warnings.append(f"reward {name} has no logged score. Does it return None for every sample?")
        return warnings

    def explain_zero_gradient(self, metrics: dict[str, float]) -> str:
        if metrics.get("judge/skipped"):
            return (
                "The judge gave no verdict that could be read. Is judge_model right? "
                "It must answer A or B before it reaches its token limit."
            )
        if "objective/unscored" in metrics and "objective/scores" not in metrics:
            return "Every reward returned None for every sample."
        if metrics.get("objective/ties") == 1:
            return "Each prompt's samples all tie. Check the reward or the judge, or raise num_samples or temperature."
        return super().explain_zero_gradient(metrics)

    def check(self) -> None:
        super().check()
        if self.run_episode and self.judge:
            raise UserError("a judge cannot score episodes. Return a score from run_episode, or set reward.")
        if self.get_rollout_shape() and not self.run_episode and bool(self.reward) == bool(self.judge):
            raise UserError("this script needs exactly one of reward and judge.")
        if self.eval_samples > 1 and (self.get_evaluation_temperature() == 0 or self.top_k == 1):
            raise UserError(
                f"eval_samples={self.eval_samples} would repeat one greedy completion. "
                "Set eval_temperature above 0, and top_k to another value than 1."
            )
        if self.judge_key_env and not os.environ.get(self.judge_key_env):
            raise UserError("judge_key_env must name an environment variable that is set, and not hold the key itself.")
        if isinstance(self.judge, str):
            check_judge_url(self.judge, self.judge_model)
        elif self.judge and not accepts_three_arguments(self.judge):
            raise UserError(f"judge {get_source_name(self.judge)} must be fn(prompts, pairs, rows).")
        for name, function in self.get_reward_functions().items():
            check_signature(name, function)

    def check_rows(self, rows: Iterable[Row]) -> None:
        super().check_rows(rows)
        columns: set[str] = set()
        functions = self.get_reward_functions()
        for row in rows:  # usually only the first: a dataset of several tasks may have a column in some rows only
            columns.update(row.record["row"])
            if all(get_required_columns(function) <= columns for function in functions.values()):
                break
        for name, function in functions.items():
            check_columns(name, function, columns)


def check_judge_url(base_url: str, judge_model: str) -> None:
    url = urlsplit(base_url)
    may_hold_secret = url.username or url.password or url.query
    if url.scheme not in ("http", "https") or may_hold_secret or not judge_model:
        raise UserError(
            "judge needs judge_model and a plain http(s) URL. "
            "Its key goes in OPENAI_API_KEY for OpenAI, or else in the variable that judge_key_env names."
        )


def get_source_name(source: RewardSource) -> str:
    """A function's name, or the last part of a model's path. For RUN/final it is the name of RUN."""
    if isinstance(source, str):
        path = Path(source)
        return path.parent.name if path.name == "final" and path.parent.name else path.name
    if isinstance(source, partial):
        return get_source_name(source.func)
    return getattr(source, "__name__", type(source).__name__)


def has_trl_signature(function: Function) -> bool:
    """Whether it takes **kwargs and has no parameter `rows`."""
    parameters = inspect.signature(function).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_kwargs and "rows" not in parameters


def accepts_three_arguments(function: Function) -> bool:
    try:
        inspect.signature(function).bind(*POSITIONAL_ARGUMENTS)
    except TypeError:
        return False
    return True


def get_required_columns(function: Function) -> set[str]:
    """The parameters of a TRL reward function that only the dataset's columns can supply."""
    if not has_trl_signature(function):
        return set()
    required = set()
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            required.add(name)
    return required - set(TRL_ARGUMENTS)


def check_signature(name: str, function: Function) -> None:
    """Refuse a function that cannot be called, or whose parameter names show that it would get the wrong values."""
    if has_trl_signature(function):
        return
    parameter_names = list(inspect.signature(function).parameters)
    is_misordered = any(
        actual != expected and actual in (*POSITIONAL_ARGUMENTS, *TRL_ARGUMENTS)
        for actual, expected in zip(parameter_names, POSITIONAL_ARGUMENTS, strict=False)
    )
    if is_misordered or not accepts_three_arguments(function):
        raise UserError(f"reward {name} has the parameters ({', '.join(parameter_names)}). {SIGNATURE_HINT}")


def check_columns(name: str, function: Function, columns: set[str]) -> None:
    missing = sorted(get_required_columns(function) - columns)
    if missing:
        raise UserError(
            f"reward {name} takes **kwargs, so it is called by keyword, but the data has no column {missing[0]}. "
            f"Its columns are {', '.join(sorted(columns))}. {SIGNATURE_HINT}"
        )
    parameter_names = list(inspect.signature(function).parameters)
    if not has_trl_signature(function) and len(parameter_names) > 2:
        third_name = parameter_names[2]
        if third_name != "rows" and third_name in columns:
            raise UserError(
                f"reward {name} would get whole rows as its parameter {third_name}, and not the column of that name. "
                "Add **kwargs to get the column, or rename the parameter to rows."
            )


@dataclass
class Sample:
    """One completion to score."""

    record: dict[str, Any]  # its prompt's Row.record
    text: str
    token_ids: list[int]


def get_positional_arguments(samples: Sequence[Sample]) -> tuple[list[Any], ...]:
    """Each sample gets its own copies, which a reward may modify."""
    prompts = [deepcopy(sample.record["prompt"]) for sample in samples]
    rows = [deepcopy(sample.record["row"]) for sample in samples]
    return prompts, [sample.text for sample in samples], rows


def get_trl_arguments(samples: Sequence[Sample], required_columns: set[str]) -> dict[str, list[Any]]:
    """The keyword arguments that GRPOTrainer passes. A column is None in the rows that lack it."""
    prompts, completions, rows = get_positional_arguments(samples)
    for index, sample in enumerate(samples):
        if sample.record["is_conversational"]:
            completions[index] = [make_message("assistant", sample.text)]
        else:
            prompts[index] = prompts[index][-1]["content"]
    completion_ids = [list(sample.token_ids) for sample in samples]

    arguments = {}
    for column in required_columns.union(*rows):
        arguments[str(column)] = [row.get(column) for row in rows]
    return arguments | {"prompts": prompts, "completions": completions, "completion_ids": completion_ids}


@cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a user's async client is bound to the loop in which it first connected."""
    return asyncio.new_event_loop()


def call_user_function(description: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a reward or a judge, and await its result if it is async.

    SystemExit becomes an error. It would otherwise end this rank alone, with status 0 and no checkpoint.
    """
    try:
        result = function(*args, **kwargs)
        if inspect.isawaitable(result):
            with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread is already running another loop
                result = pool.submit(get_event_loop().run_until_complete, result).result()
        return result
    except SystemExit as error:
        raise UserError(
            f"{description} raised SystemExit({error.code!r}). If it runs sampled code, run that in a subprocess."
        ) from None


def validate_scores(name: str, result: Any, expected_count: int) -> np.ndarray:
    """[samples], with NaN where the reward returned None."""
    expected = f"reward {name} must return a list with a number or None for each completion"
    if isinstance(result, Mapping | Set | str | bytes):
        raise UserError(f"{expected}, not a {type(result).__name__}.")
    try:
        scores = [None if score is None else float(score) for score in result]
    except (TypeError, ValueError):
        raise UserError(f"{expected}.") from None
    if len(scores) != expected_count:
        raise UserError(f"reward {name} returned {len(scores)} scores for {expected_count} completions.")
    for score in scores:
        if score is not None and not math.isfinite(score):
            raise UserError(f"reward {name} returned {score}. Return None for a completion that cannot be scored.")
    return np.array(scores, np.float64)


class Rewards:
    """The configured rewards, with their models loaded."""

    def __init__(self, cfg: Scoring, is_raw: bool) -> None:
        self.functions: dict[str, Function] = {}
        self.weights: dict[str, float] = {}
        for name, (source, weight) in cfg.get_weighted_rewards().items():
            self.functions[name] = load_reward_model(cfg, source, is_raw) if isinstance(source, str) else source
            self.weights[name] = weight

    def score_samples(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        """Name -> [samples]: each reward before its weight, with NaN where it returned None."""
        rewards = {}
        for name, function in self.functions.items():
            if not samples:
                result = []
            elif has_trl_signature(function):
                arguments = get_trl_arguments(samples, get_required_columns(function))
                result = call_user_function(f"reward {name}", function, **arguments)
            else:
                result = call_user_function(f"reward {name}", function, *get_positional_arguments(samples))
            rewards[name] = validate_scores(name, result, len(samples))
        return rewards

    def compute_weighted_sum(self, rewards: dict[str, np.ndarray]) -> np.ndarray:
        """[samples]: the sum over the rewards that scored each sample, or NaN if none did.

        The rewards that an episode returned have a weight of 1.
        """
        weighted = np.array([self.weights.get(name, 1.0) * values for name, values in rewards.items()])
        return np.where(np.isnan(weighted).all(axis=0), np.nan, np.nansum(weighted, axis=0))
