"""The summary that ends a run: samples from before and after, held-out metrics and warnings."""

import itertools
import shutil
import textwrap
import zlib

import numpy as np

from configurator import Config
from engine import Metrics
from errors import escape_control_characters
from run.curves import match_metrics
from run.probe import Probe, Sample
from run.state import RunState

# Changes in nats per token of the same sequences. bfloat16 rounding alone changes them by about 0.01.
MIN_EXPECTED_CHANGE = 0.025
MAX_DATA_LOGP_DROP = 1.0  # of the data's own completions
MAX_INITIAL_LOGP_DROP = 4.0  # of the starting model's completions, which a run may well intend to move away from
MAX_SAMPLE_LINES = 8


def format_summary(cfg: Config, state: RunState, history: list[Metrics], has_held_out: bool) -> str:
    """`history` holds the lines of metrics.jsonl."""
    lines = []
    probes = {"before": state.initial_probe, "after": state.latest_probe}
    samples = {title: probe.displayed_samples for title, probe in probes.items() if probe}
    if samples and all(samples.values()):
        source = "held-out prompts" if has_held_out else "TRAINING prompts, as none are held out"
        lines += [f"\ncompletions of {source}:", format_side_by_side(samples)]

    for name in match_metrics(cfg.get_headline_metrics(), state.latest_metrics):
        if name in state.initial_metrics:
            before = state.initial_metrics[name]
            after = state.latest_metrics[name]
            lines.append(f"held-out {name}: {before:.3f} before, {after:.3f} after")

    warnings = list(cfg.get_closing_warnings(history))
    if 2 * state.zero_gradient_steps > state.step:
        warnings.append(f"{state.zero_gradient_steps} of the {state.step} steps gave no gradient.")
    if state.initial_probe and state.latest_probe:
        warnings.append(diagnose_run(cfg, state.initial_probe, state.latest_probe))
    lines += [f"warning: {warning}" for warning in warnings if warning]
    return "\n".join(lines)


def diagnose_run(cfg: Config, before: Probe, after: Probe) -> str:
    """Return a warning if the model has collapsed or barely moved, or ""."""
    row_count = min(len(before.sequence_scores), len(after.sequence_scores))
    if not row_count:
        return ""
    change = np.subtract(after.sequence_scores[:row_count], before.sequence_scores[:row_count])  # [rows, sequences]
    if not cfg.scalar_head:
        logp_drop = -change[:, 0].mean()  # a pair's first sequence is the chosen one
        symptom = find_collapse_symptom(before, after, logp_drop)
        if symptom:
            return f"the model may have collapsed. {symptom}. {cfg.explain_collapse()}."
    mean_change = np.abs(change).mean()
    if mean_change < MIN_EXPECTED_CHANGE:
        quantity = "scores" if cfg.scalar_head else "log-probs per token"
        return f"the model has barely moved: its {quantity} changed by {mean_change:.3f}. Raise lr or epochs."
    return ""


def find_collapse_symptom(before: Probe, after: Probe, logp_drop: float) -> str:
    if before.initial_completions and logp_drop > MAX_INITIAL_LOGP_DROP:
        return f"The starting model's completions fell by {logp_drop:.1f} nats per token"
    if not before.initial_completions and logp_drop > MAX_DATA_LOGP_DROP:
        return f"The data's own completions fell by {logp_drop:.1f} nats per token"
    if is_degenerate(after.greedy_samples) and not is_degenerate(before.greedy_samples):
        return "Its completions are empty, all alike or repetitive"
    return ""


def is_degenerate(samples: list[Sample]) -> bool:
    """Whether different prompts get the same completion, or most completions are empty or repetitive."""
    prompts = {sample["prompt"] for sample in samples}
    completions = [sample["answer"].strip().encode() for sample in samples]
    if len(prompts) > 2 and len(set(completions)) == 1:
        return True
    degenerate = [text for text in completions if not text or len(zlib.compress(text)) < len(text) / 4]
    return 2 * len(degenerate) > len(completions)


def format_side_by_side(samples_by_title: dict[str, list[Sample]]) -> str:
    """Format one column for each title. The lists hold samples of the same prompts."""
    terminal_width = min(shutil.get_terminal_size((120, 0)).columns, 160)
    column_width = max(terminal_width // len(samples_by_title) - 3, 20)
    lines = []
    for samples in zip(*samples_by_title.values(), strict=False):
        if len({sample["prompt"] for sample in samples}) > 1:  # the data was changed by a resume
            continue
        lines.append("\n> " + " ".join(textwrap.wrap(samples[0]["prompt"], 100, max_lines=3)))
        titled_samples = zip(samples_by_title, samples, strict=True)
        columns = [format_column(title, sample, column_width) for title, sample in titled_samples]
        for cells in itertools.zip_longest(*columns, fillvalue=""):
            lines.append("  " + " | ".join(cell.ljust(column_width) for cell in cells).rstrip())
    return "\n".join(lines) + "\n"


def format_column(title: str, sample: Sample, width: int) -> list[str]:
    if sample.get("score") is not None:
        title += f" (score {sample['score']:.3f})"
    lines = []
    for paragraph in escape_control_characters(sample["answer"]).splitlines():
        lines += textwrap.wrap(paragraph, width)
    if len(lines) > MAX_SAMPLE_LINES:
        lines[MAX_SAMPLE_LINES:] = ["[...]"]
    return [f"{title}:", *(lines or ["(nothing)"])]
