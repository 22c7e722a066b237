"""The progress that a checkpoint's state.json holds. Its keys are a stored format, and do not follow field names."""

from dataclasses import dataclass, field
from typing import Any

from engine import Metrics
from pretrained.writer import ExportMetadata
from run.probe import Probe


@dataclass
class RunState:
    step: int = 0  # the number of completed steps
    notes: dict[str, Any] = field(default_factory=dict)  # the script's own
    pending_metrics: Metrics = field(default_factory=dict)  # the last step's, until it is evaluated and logged
    zero_gradient_steps: int = 0
    initial_metrics: Metrics = field(default_factory=dict)  # held-out, of the starting model
    latest_metrics: Metrics = field(default_factory=dict)
    initial_probe: Probe | None = None  # format 1 has none
    latest_probe: Probe | None = None


def serialize_state(state: RunState, export_metadata: ExportMetadata) -> dict[str, Any]:
    notes = state.notes | {
        "idle": state.zero_gradient_steps,
        "first": state.initial_metrics,
        "last": state.latest_metrics,
        "before": serialize_probe(state.initial_probe),
        "after": serialize_probe(state.latest_probe),
    }
    return {"step": state.step, "notes": notes, "unlogged": state.pending_metrics, "recipe": export_metadata.to_json()}


def parse_state(stored: dict[str, Any]) -> RunState:
    notes = dict(stored["notes"])
    return RunState(
        step=stored["step"],
        pending_metrics=stored.get("unlogged", {}),
        zero_gradient_steps=notes.pop("idle", 0),
        initial_metrics=notes.pop("first", {}),
        latest_metrics=notes.pop("last", {}),
        initial_probe=parse_probe(notes.pop("before", None)),
        latest_probe=parse_probe(notes.pop("after", None)),
        notes=notes,
    )


def serialize_probe(probe: Probe | None) -> dict[str, Any] | None:
    if probe is None:
        return None
    return {
        "samples": probe.greedy_samples,
        "shown": probe.displayed_samples,
        "marks": probe.sequence_scores,
        "own": probe.initial_completions,
    }


def parse_probe(stored: dict[str, Any] | None) -> Probe | None:
    if stored is None:
        return None
    return Probe(
        greedy_samples=stored["samples"],
        displayed_samples=stored["shown"],
        sequence_scores=stored["marks"],
        initial_completions=stored.get("own", []),
    )
