"""File helpers: atomic writes, JSON and JSONL, and content hashes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from errors import UserError

SOURCE_ROOT = Path(__file__).parent


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def iter_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a run's JSONL log, each of which has a `step`. A missing file has none."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:  # a live or killed run may have written part of a line
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def remove_path(path: Path) -> None:
    """Remove a file, a symlink or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def atomic_remove(path: Path) -> None:
    """Rename `path` before removing it, so that a kill cannot leave an incomplete directory under its name."""
    partial = get_partial_path(path)
    remove_path(partial)
    if path.exists():
        path.rename(partial)
        remove_path(partial)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which replaces `path` once it is complete and on disk."""
    partial = get_partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(partial)
    try:
        yield partial
        if partial.is_dir():
            apply_umask(partial)
        for written in [*partial.rglob("*"), partial]:
            flush_to_disk(written)
        if path.is_dir():  # rename() cannot replace a directory that has entries
            previous = path.with_name(f"{path.name}.previous.partial")
            remove_path(previous)
            path.rename(previous)
            partial.rename(path)
            remove_path(previous)
        else:
            partial.replace(path)
    finally:
        remove_path(partial)


def apply_umask(directory: Path) -> None:
    """Give the files in a new directory the umask's mode. safetensors creates its files with mode 0600."""
    file_mode = directory.stat().st_mode & 0o666  # os.umask() cannot be read without changing it for every thread
    for path in directory.rglob("*"):
        if path.is_file() and path.stat().st_mode & 0o666 != file_mode:
            path.chmod(file_mode)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def compute_hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor() as pool:
        return compute_hash(*pool.map(hash_file, paths))


def hash_source(*patterns: str) -> str:
    """Hash the project's files that match the glob `patterns`, so that editing them invalidates a cache."""
    paths = []
    for pattern in patterns:
        matches = sorted(SOURCE_ROOT.glob(pattern))
        if not matches:
            raise FileNotFoundError(f"The cache key pattern {pattern!r} matches no file in {SOURCE_ROOT}.")
        paths += matches
    return hash_files(paths)
