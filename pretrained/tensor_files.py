"""Index the safetensors files of a model directory, without loading their tensors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from errors import UserError
from files import read_json

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".gguf")


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read_rows: Callable[[slice], Tensor]  # a slice along dimension 0


def find_safetensors_files(directory: Path) -> list[Path]:
    """Empty only if the directory has no weights in any format, which means random initialisation."""
    if (directory / "model.safetensors").exists():
        return [directory / "model.safetensors"]
    weight_map = read_json(directory / "model.safetensors.index.json").get("weight_map")
    if weight_map:
        return [directory / name for name in sorted(set(weight_map.values()))]
    for path in directory.iterdir():
        if path.suffix in WEIGHT_SUFFIXES:
            raise UserError(f"{directory} has {path.name}, but no model.safetensors or model.safetensors.index.json.")
    return []


def index_safetensors(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():
                    shape = tuple(file.get_slice(key).get_shape())
                    tensors[key] = StoredTensor(shape, partial(read_rows, path, key))
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or truncated ({error}). Download it again.") from None
    return tensors


def read_rows(path: Path, key: str, rows: slice) -> Tensor:
    with safe_open(path, "pt") as file:  # reopened for each read, so that pages already read do not stay mapped
        return file.get_tensor(key)[rows]


def get_file_stats(paths: list[Path]) -> list[list[int]]:
    """[size, modification time] of each file that exists. While these are unchanged, hashing it again is skipped."""
    stats = [path.stat() for path in paths if path.exists()]
    return [[stat.st_size, stat.st_mtime_ns] for stat in stats]
