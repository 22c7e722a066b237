"""Decide whether a command starts a run, resumes one or finds it finished, and keep what a resume must not change."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import numpy as np

from configurator import Training
from errors import UserError
from packing import Step
from run.checkpoint import get_checkpoint_step
from run.fingerprint import Fingerprint, list_differences
from run.stored_run import StoredRun


@dataclass
class StartDecision:
    is_new: bool = False  # nothing of a stored run is kept
    overwrites: bool = False  # a stored run has results, which this one replaces
    is_finished: bool = False  # final/ exists and no steps are left
    checkpoint: Path | None = None
    changes: list[str] = field(default_factory=list)  # what --resume accepted


def is_inherited(cfg: Training, stored: StoredRun) -> bool:
    """Whether this command may continue the stored run, and so takes that run's date and Hub commits."""
    return stored.has_results and not (cfg.overwrite and stored.is_finished)


def get_template_date(cfg: Training, stored: StoredRun) -> str:
    if cfg.template_date:
        return cfg.template_date
    if is_inherited(cfg, stored) and stored.settings.get("template_date"):
        return stored.settings["template_date"]
    return date.today().isoformat()


def get_pinned_commits(cfg: Training, stored: StoredRun) -> dict[str, str]:
    if not is_inherited(cfg, stored):
        return {}
    return stored.record.get("Hub commits", {})


def restore_split(cfg: Training, stored: StoredRun) -> tuple[int | None, list[str] | None]:
    """Return the `split_seed` and the held-out prompt keys that give a stored run's own held-out rows."""
    if cfg.overwrite or not stored.has_weights:
        return cfg.split_seed, None
    if "held-out prompts" not in stored.record:  # stored before the keys were, when `seed` decided the split
        if stored.settings.get("eval_fraction"):
            return stored.settings["seed"], None
        return cfg.split_seed, [] if cfg.resume else None
    if cfg.resume or any(entry["changes"] for entry in stored.history):
        return stored.settings.get("split_seed"), stored.record["held-out prompts"]
    return cfg.split_seed, None  # the same command computes the same split, and another one is reported as different


def decide_start(cfg: Training, stored: StoredRun, fingerprint: Fingerprint, row_count: int) -> StartDecision:
    """Raise UserError if the directory holds another run and no flag says what to do. This changes no file."""
    if not stored.has_results:
        return StartDecision(is_new=True)
    changes = list_differences(cfg, stored, fingerprint)
    # The same run, stopped, resumes even under --overwrite. Otherwise a requeued job would lose its steps.
    if cfg.overwrite and (changes or stored.is_finished):
        return StartDecision(is_new=True, overwrites=True)
    if not changes:
        return StartDecision(is_finished=stored.is_finished, checkpoint=stored.checkpoint)
    if not cfg.resume:
        raise UserError(
            f"{cfg.out_dir} holds a different run: {'; '.join(changes)}. Pass --resume to continue from its "
            "checkpoint, or --overwrite to replace it. Or set another out_dir."
        )
    if not stored.has_weights:  # no step survived, so every change is safe
        return StartDecision(changes=changes)
    return decide_changed_resume(cfg, stored, fingerprint, row_count, changes)


def decide_changed_resume(
    cfg: Training, stored: StoredRun, fingerprint: Fingerprint, row_count: int, changes: list[str]
) -> StartDecision:
    completed_steps = stored.last_logged_step
    if stored.checkpoint and not stored.is_finished:
        completed_steps = get_checkpoint_step(stored.checkpoint)
    planned_steps = len(cfg.plan(row_count))
    is_finished = stored.is_finished and completed_steps == planned_steps

    conflict = find_input_conflict(cfg, stored, fingerprint)
    if not conflict and completed_steps > planned_steps:
        conflict = f"it has done {completed_steps} steps, and these settings give only {planned_steps}. Raise epochs"
    if not conflict and not is_finished and not stored.checkpoint:
        conflict = "it has no checkpoint"
    if not conflict:
        conflict = find_position_conflict(cfg, stored, fingerprint, row_count, completed_steps)
    if conflict:
        raise UserError(
            f"cannot resume {cfg.out_dir}: {conflict}. To continue from its weights alone, start a run in another "
            f"out_dir with {describe_stored_weights(cfg, stored)}. The differences: {'; '.join(changes)}."
        )
    return StartDecision(is_finished=is_finished, checkpoint=stored.checkpoint, changes=changes)


def describe_stored_weights(cfg: Training, stored: StoredRun) -> str:
    if stored.is_finished:
        return f"--model={Path(cfg.out_dir, 'final')}"
    return f"the model that `python export.py {stored.checkpoint} exported` writes"


def find_input_conflict(cfg: Training, stored: StoredRun, fingerprint: Fingerprint) -> str:
    """Return why the checkpoint does not fit this run's base model, dtype or held-out rows, or ""."""
    if stored.record["model"] != fingerprint.digests["model"]:
        return f"its base model is not the one in model={cfg.model}. Set model to the original"
    if stored.settings.get("dtype") == "bfloat16" and cfg.dtype != "bfloat16":
        return "its master weights hold bfloat16 dither, which would be noise in float32. Pass --dtype=bfloat16"
    stored_fraction = stored.settings["eval_fraction"]
    if cfg.eval_fraction != stored_fraction and not cfg.eval_data:
        return f"its held-out rows cannot change. Pass --eval_fraction={stored_fraction}, or set eval_data"
    split_is_recomputed = "held-out prompts" not in stored.record and stored_fraction > 0
    if split_is_recomputed and stored.record["tokenised eval_data"] != fingerprint.digests["tokenised eval_data"]:
        return (
            "an earlier release stored it, so its held-out rows can be recovered only from its own data. "
            "Resume once with that data, which records the rows"
        )
    return ""


def find_position_conflict(
    cfg: Training, stored: StoredRun, fingerprint: Fingerprint, row_count: int, completed_steps: int
) -> str:
    """A resume skips the first `completed_steps` of the new plan. Return why that would lose rows, or ""."""
    integer_settings = {name: value for name, value in stored.settings.items() if isinstance(value, int | None)}
    stored_cfg = cfg.replace(**integer_settings)
    plan = cfg.plan(row_count)
    skipped_steps = plan[:completed_steps]

    stored_row_count = stored.record.get("training rows")
    if stored.record["tokenised data"] == fingerprint.digests["tokenised data"]:
        stored_row_count = row_count
    if stored_row_count and have_same_rows(stored_cfg, stored_row_count, skipped_steps):
        return ""
    if not have_same_rows(stored_cfg, row_count, skipped_steps):
        return (
            f"these settings put other rows in its first {completed_steps} step(s), so some rows would be skipped or "
            "repeated. Restore the settings that order the data, such as batch_size, shuffle and seed"
        )
    untrained_rows = collect_row_indices(skipped_steps) - collect_row_indices(plan[completed_steps:])
    if untrained_rows:
        return (
            f"the number of training rows has changed, which reorders them, and up to {len(untrained_rows)} would "
            "never be trained. Raise epochs so that a full pass remains"
        )
    return ""


def have_same_rows(stored_cfg: Training, row_count: int, steps: list[Step]) -> bool:
    """Whether `steps` train the same rows as the first steps of the stored run's plan."""
    stored_plan = stored_cfg.plan(row_count)
    for stored_step, step in zip(stored_plan, steps, strict=False):
        indices = step.indices
        if stored_step is stored_plan[-1] and len(stored_step.indices) < stored_cfg.batch_size:
            indices = indices[: len(stored_step.indices)]  # the plan ended inside this batch, and a longer one fills it
        if not np.array_equal(stored_step.indices, indices):
            return False
    return True


def collect_row_indices(steps: list[Step]) -> set[int]:
    return {index for step in steps for index in step.indices.tolist()}
