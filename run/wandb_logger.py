"""Send a run's settings, metrics and samples to wandb. A failure there never ends the run."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from errors import escape_control_characters
from files import read_json, write_json
from run.redaction import redact_text

TIMEOUT_SECONDS = 25  # for connecting, and for the last upload


class WandbLogger:
    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        """wandb.json holds the wandb run's id and the last step sent, so that a resume continues that run."""
        self.state_path = directory / "wandb.json"
        self.state = read_json(self.state_path) or {"id": uuid.uuid4().hex[:12], "step": 0}
        self.has_failed = False
        self.run: Any = None
        with self.catch_failure():
            write_json(self.state_path, self.state)
            self.run = start_wandb_run(directory, settings, self.state["id"])

    @contextmanager
    def catch_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_failed = True
            cause = escape_control_characters(redact_text(f"{type(error).__name__}: {error}"))
            tqdm.write(f"wandb failed ({cause}). The run is unaffected, and metrics.jsonl has every step.")

    def log_step(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if self.has_failed or step <= self.state["step"]:  # wandb already has the steps that a resume repeats
            return
        with self.catch_failure():
            import wandb

            if samples:
                rows = [list(sample.values()) for sample in samples]
                metrics = metrics | {"samples": wandb.Table(columns=list(samples[0]), data=rows)}
            self.state["step"] = step
            write_json(self.state_path, self.state)
            self.run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        if self.run:
            with self.catch_failure():
                self.run.finish()


def start_wandb_run(directory: Path, settings: dict[str, Any], run_id: str) -> Any:
    import wandb

    wandb_settings = wandb.Settings(
        quiet=True,
        login_timeout=TIMEOUT_SECONDS,
        init_timeout=TIMEOUT_SECONDS,
        finish_timeout=TIMEOUT_SECONDS,
        finish_timeout_raises=True,
        # The console output, the code, the git diff and the command line could each hold a secret.
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
    )
    return wandb.init(
        project=settings["wandb_project"],
        name=directory.name,
        dir=directory,
        config=settings,
        id=run_id,
        resume="allow",
        settings=wandb_settings,
    )
