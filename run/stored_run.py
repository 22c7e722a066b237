"""Read the run that an output directory holds. The keys of run.json are a stored format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from files import iter_log, read_json
from run.checkpoint import list_checkpoints

# Set in the old run's run.json while --overwrite moves its files, so that a partly moved run is never resumed.
MOVING_TO_KEY = "moving to"


@dataclass
class StoredRun:
    """The default instance stands for a directory that holds no run."""

    record: dict[str, Any] = field(default_factory=dict)  # run.json
    settings: dict[str, Any] = field(default_factory=dict)  # config.json
    last_logged_step: int = 0
    checkpoint: Path | None = None  # the newest
    is_finished: bool = False  # final/ exists

    @property
    def has_weights(self) -> bool:
        return self.is_finished or self.checkpoint is not None

    @property
    def has_results(self) -> bool:
        return self.has_weights or self.last_logged_step > 0

    @property
    def history(self) -> list[dict[str, Any]]:
        """An entry for the first start, and one for each change that the run was resumed over."""
        return self.record.get("history", [])

    @property
    def started_in_format_1(self) -> bool:
        return self.has_results and self.record.get("first format", 1) == 1


def read_stored_run(directory: Path) -> StoredRun:
    record = read_json(directory / "run.json")
    if "script" not in record or "tokenised data" not in record:  # absent, or another program's run.json
        return StoredRun()
    if MOVING_TO_KEY in record:
        return StoredRun(record)
    return StoredRun(
        record=record,
        settings=read_json(directory / "config.json"),
        last_logged_step=max((line["step"] for line in iter_log(directory / "metrics.jsonl")), default=0),
        checkpoint=next(reversed(list_checkpoints(directory / "checkpoints")), None),
        is_finished=(directory / "final").exists(),
    )
