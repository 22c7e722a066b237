"""The files in a run's output directory. A run changes only files that it wrote, and deletes none before its
replacement is complete.

run.json lists the names that the run writes, before it writes them. Any other file with such a name is refused.
"""

import re
import time
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from configurator import Training
from errors import UserError
from files import atomic_remove, atomic_write, write_json
from ops import distributed
from run.fingerprint import Fingerprint, iter_setting_paths, list_model_directories
from run.resume import StartDecision
from run.stored_run import MOVING_TO_KEY, StoredRun

# Glob patterns. Every run may write the first list.
RUN_ARTIFACTS = [
    *("run.json", "config.json", "source", "checkpoints", "final", "final_step_*[0-9]"),
    *("metrics.jsonl", "samples.jsonl", "curves.png", "wandb.json", "trace_step*_rank*.json"),
]
ADAPTER_ARTIFACTS = ["adapter", "adapter_step_*[0-9]"]
OVERWRITTEN_RUN = "overwritten_run"  # holds the old run until the new one has a checkpoint or a model

EXPORT_DIRECTORY = re.compile(r"(final|adapter)(_step_\d+)?")
NUMBERED_ENTRY = re.compile(r"((best_)?step_)?\d+(\..*partial)?")  # in checkpoints/ and source/


def lock_directory(directory: Path) -> AbstractContextManager[Any]:
    """Return an acquired lock, which is released on leaving it or when this process ends."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another process is training in {directory}. Wait for it, or set another out_dir.") from None
    except OSError as error:
        raise UserError(f"cannot write to out_dir {directory}: {error.strerror}.") from None


def check_shared_filesystem(directory: Path) -> None:
    """All ranks must see one directory, since each writes its own shard of a checkpoint."""
    marker = directory / distributed.all_gather_object(f".{uuid.uuid4().hex}")[0]
    distributed.run_on_rank0(marker.touch)
    for delay_seconds in (1, 4):  # a network filesystem may cache directory listings
        if not marker.exists():
            time.sleep(delay_seconds)
    is_visible = distributed.all_gather_object(marker.exists())
    distributed.run_on_rank0(marker.unlink)
    if not all(is_visible):
        rank = is_visible.index(False)
        raise UserError(f"rank {rank} sees another {directory} than rank 0. All nodes must share out_dir.")


class OutputDirectory:
    """Used on rank 0, under the directory's lock. Nothing is written before `initialize`."""

    def __init__(self, cfg: Training, stored: StoredRun, decision: StartDecision, fingerprint: Fingerprint) -> None:
        self.path = Path(cfg.out_dir)
        self.stored = stored
        self.decision = decision
        self.fingerprint = fingerprint
        self.record: dict[str, Any] = {}
        self.stored_patterns = get_stored_patterns(stored)
        self.patterns = list_artifact_patterns(cfg)
        self.replaces_stored_run = decision.overwrites or MOVING_TO_KEY in stored.record
        self.check_no_foreign_files()
        self.check_inputs_are_kept(cfg)

    def find_paths(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]

    def find_stored_exports(self) -> list[Path]:
        return self.find_paths(name for name in ("final", "adapter") if name in self.stored_patterns)

    def check_no_foreign_files(self) -> None:
        new_patterns = [pattern for pattern in self.patterns if pattern not in self.stored_patterns]
        foreign_paths = [path for path in self.find_paths(new_patterns) if not is_empty_directory(path)]
        if self.replaces_stored_run:
            for directory in filter(Path.is_dir, self.find_paths(self.stored_patterns)):
                foreign_paths += [entry for entry in directory.iterdir() if not self.is_stored_entry(entry)]
        if foreign_paths:
            raise UserError(
                f"{foreign_paths[0]} is not a run's file, and this run would replace it. "
                "Move it, or set another out_dir."
            )

    def is_stored_entry(self, entry: Path) -> bool:
        """Whether the stored run wrote this entry of one of its subdirectories."""
        if not EXPORT_DIRECTORY.fullmatch(entry.parent.name):
            return NUMBERED_ENTRY.fullmatch(entry.name) is not None
        exported_names = self.stored.record.get("exported files")
        return exported_names is None or entry.name in exported_names

    def check_inputs_are_kept(self, cfg: Training) -> None:
        if self.replaces_stored_run:
            replaced_paths = self.find_paths(self.stored_patterns)
        elif self.decision.is_finished:
            replaced_paths = []
        else:
            replaced_paths = [*self.find_stored_exports(), self.path / OVERWRITTEN_RUN]
        input_paths = list(self.fingerprint.user_sources)
        for _, path in iter_setting_paths(cfg):
            input_paths += list_model_directories(path)
        for input_path in input_paths:
            if any(input_path.resolve().is_relative_to(path.resolve()) for path in replaced_paths):
                raise UserError(f"this run reads {input_path}, which it would replace. Set another out_dir.")

    def initialize(self, step: int, metadata: dict[str, Any]) -> None:
        """Record this run, which continues after `step`. `metadata` holds further entries of run.json."""
        if self.replaces_stored_run:
            self.move_stored_run()
        if self.decision.changes and not self.decision.is_finished:
            self.rename_exports()

        history = []
        patterns = self.patterns
        if not self.decision.is_new:
            self.record = dict(self.stored.record)
            history = self.stored.history
            patterns = [*self.stored_patterns, *self.patterns]
        is_recorded = bool(history) and not self.decision.changes
        if not is_recorded:
            history = [*history, {"step": step, "changes": self.decision.changes} | self.fingerprint.git_commits]
        self.record |= self.fingerprint.digests | {"code": self.fingerprint.code_hashes, "history": history}
        self.record |= {"artifacts": sorted(set(patterns))} | metadata
        write_json(self.path / "run.json", self.record)
        write_json(self.path / "config.json", self.fingerprint.settings)
        source_directory = self.path / "source" / str(len(history) - 1)
        if not source_directory.exists():
            self.copy_sources(source_directory)

    def move_stored_run(self) -> None:
        """Move the stored run's files into OVERWRITTEN_RUN. A later start completes an interrupted move."""
        earlier_count = len(self.find_paths([f"{OVERWRITTEN_RUN}/*"]))
        destination = self.stored.record.get(MOVING_TO_KEY, f"{OVERWRITTEN_RUN}/{earlier_count}")
        marked_record = self.stored.record | {"artifacts": [*self.stored_patterns, OVERWRITTEN_RUN]}
        write_json(self.path / "run.json", marked_record | {MOVING_TO_KEY: destination})
        (self.path / destination).mkdir(parents=True, exist_ok=True)
        for path in self.find_paths(self.stored_patterns):
            if path.name not in ("run.json", OVERWRITTEN_RUN):
                path.rename(self.path / destination / path.name)

    def rename_exports(self) -> None:
        """Keep the exports of a run that is being extended, as final_step_N/ and adapter_step_N/."""
        for path in self.find_stored_exports():
            destination = path.with_name(f"{path.name}_step_{self.stored.last_logged_step:06d}")
            atomic_remove(destination)  # an earlier export of the same step
            path.rename(destination)

    def copy_sources(self, directory: Path) -> None:
        with atomic_write(directory) as partial:
            partial.mkdir(0o700)  # redaction cannot recognise every secret
            for index, (path, text) in enumerate(self.fingerprint.user_sources.items()):
                destination = partial / path.name
                if destination.exists():
                    destination = partial / f"{index}_{path.name}"
                destination.write_text(text, encoding="utf-8")

    def complete_export(self) -> None:
        """List the exported files in run.json, so that --overwrite can tell them from files that a user adds."""
        self.remove_overwritten_run()
        names = set(self.record.get("exported files", []))
        for directory in self.find_paths(["final", "adapter"]):
            names.update(entry.name for entry in directory.iterdir())
        self.record["exported files"] = sorted(names)
        write_json(self.path / "run.json", self.record)

    def remove_overwritten_run(self) -> None:
        atomic_remove(self.path / OVERWRITTEN_RUN)


def list_artifact_patterns(cfg: Training) -> list[str]:
    patterns = [*RUN_ARTIFACTS, OVERWRITTEN_RUN]
    if cfg.lora_rank:
        patterns += ADAPTER_ARTIFACTS
    if cfg.get_rollout_shape():
        patterns.append("rollouts.jsonl")
    return patterns


def get_stored_patterns(stored: StoredRun) -> list[str]:
    if not stored.record:
        return []
    if "artifacts" in stored.record:
        return stored.record["artifacts"]
    if stored.settings.get("lora_rank"):  # earlier releases stored no list
        return [*RUN_ARTIFACTS, *ADAPTER_ARTIFACTS]
    return RUN_ARTIFACTS


def is_empty_directory(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
