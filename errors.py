"""Errors that a user can fix, and how a command reports them: one message per node, with no traceback."""

import difflib
import os
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

from tqdm import tqdm

OUT_OF_MEMORY_MESSAGE = (
    "out of memory. Lower micro_batch_tokens or max_len (when sampling, rollout_tokens), or set ac_mode=full, "
    "reshard_after_forward=True, lora_rank=16 or cpu_offload=True, or use more ranks."
)
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all except tab and newline

# tqdm's default lock is a multiprocessing semaphore, which Python reports as leaked after excepthook's os._exit.
tqdm.set_lock(threading.RLock())


class UserError(Exception):
    """The settings, the data or the model are invalid. The message says what to change."""


class NonFiniteLossError(UserError):
    """A step's loss or gradient is not finite. `Run` prefixes the message with "step N"."""

    is_on_every_rank = True


class Result(NamedTuple):
    """What a script's `main` returns: its output directory, if it has one, and its last metrics."""

    folder: Path | None
    metrics: dict[str, Any]


class RunAlreadyFinished(SystemExit):
    """The output directory holds the finished run. A command exits with status 0, and `launch` returns `result`."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def suggest_name(name: str, names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `names`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(names), n=1, cutoff=0.5)
    if not matches:
        return ""
    return f" Did you mean {matches[0]}?"


def escape_control_characters(text: str) -> str:
    """Make `text` safe to print: escape sequences in users' data must not reach the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def is_first_rank_to_fail() -> bool:
    """Return True on the first rank of this node to fail. The others repeat its error or report a lost connection."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # torchrun's <launch>/<rank>/error.json
    if not error_file or error_file == os.devnull:
        return True
    try:
        (Path(error_file).parents[1] / "reported").touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # the disk is full, and a repeated message is better than none
        return True
    return True


def print_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, UserError):
        print(f"\nerror: {escape_control_characters(str(error))}", file=sys.stderr)
    elif error_type is KeyboardInterrupt:
        print("\nstopped", file=sys.stderr)
    elif error_type.__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error):
        print(f"\nerror: {OUT_OF_MEMORY_MESSAGE}", file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)


def excepthook(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """The commands' `sys.excepthook`."""
    # torch.distributed wraps this hook, and buffers its stderr until it returns, which it never does.
    sys.stderr = sys.__stderr__ or sys.stderr
    if is_first_rank_to_fail():
        print_error(error_type, error, traceback)
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would wait for collectives that the other ranks will never join.
    os._exit(130 if error_type is KeyboardInterrupt else 1)
