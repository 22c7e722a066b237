"""Writes that rank 0 performs for all ranks."""

from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from errors import UserError
from ops import distributed


def make_write_error(path: Path, cause: BaseException) -> UserError:
    return UserError(f"could not write {path} ({cause}). Check the disk's free space.")


def write_on_rank0[T](path: Path, write: Callable[[], T]) -> T:
    """Return rank 0's result of `write()`. If it fails, every rank raises, so they can still save a checkpoint."""

    def write_if_rank0() -> T | None:
        if distributed.get_rank() > 0:
            return None
        try:
            return write()
        except (OSError, SafetensorError) as error:
            raise make_write_error(path, error) from None

    return distributed.run_on_all_ranks(write_if_rank0)[0]  # type: ignore[return-value]
