"""Resolve a `data` setting to its sources: files, directories, globs, Hub datasets or rows in memory."""

import glob
import hashlib
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from errors import UserError
from files import compute_hash, hash_file
from formats.readers import ARROW_EXTENSIONS, READERS, number_rows
from pretrained.hub import describe_hub_error, set_request_timeout

HUB_DATASET = re.compile(r"(?P<path>\w[\w.-]*/[\w.-]+)(?:@(?P<subset>[^:]+))?(?::(?P<split>.+))?")
DATASETS_METADATA_FILE = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow")
RUN_ARTIFACT = re.compile(
    r"(config|run|wandb|held_out.*)\.json|(metrics|samples|rollouts)\.jsonl|trace_step.*"
    r"|(final|adapter)(_step_\d+)?|checkpoints|source|overwritten_run"
)
SPLIT_PATTERNS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing|(held|hold).?out",
}
MAX_LISTED_NAMES = 4


class SourceRow(NamedTuple):
    source_name: str
    location: str  # the file and line, for messages
    raw_row: Any  # exactly as stored; rewards receive this
    row: Any  # the same, without the nulls that Arrow adds


class Table(NamedTuple):
    """A source that is not a file: a datasets.Dataset or a list of rows."""

    name: str
    rows: Any


@dataclass
class Sources:
    selected: list[Path | Table] = field(default_factory=list)
    other_splits: list[Path] = field(default_factory=list)

    def __str__(self) -> str:
        names = format_names([get_source_name(source) for source in self.selected])
        if self.other_splits:
            return f"{names} (skipped, as other splits: {format_names(self.other_splits)})"
        return names

    def compute_digest(self) -> str:
        return compute_hash([(get_source_name(source), hash_source_content(source)) for source in self.selected])

    def iter_rows(self) -> Iterator[SourceRow]:
        for source in self.selected:
            try:
                yield from iter_source_rows(source)
            except UnicodeDecodeError:
                raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8).") from None
            except (OSError, EOFError, ValueError, zlib.error) as error:
                raise UserError(f"{get_source_name(source)} cannot be read: {error}") from None


def get_source_name(source: Path | Table) -> str:
    return str(source) if isinstance(source, Path) else source.name


def get_extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_names(names: list[Any]) -> str:
    text = ", ".join(map(str, names[:MAX_LISTED_NAMES]))
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    return text


def pickle_row(row: Any, location: str) -> bytes:
    """Unlike JSON, pickle keeps the type of every column."""
    try:
        return pickle.dumps(row)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{location}: a column cannot be pickled for the token cache: {error}") from None


def hash_source_content(source: Path | Table) -> str:
    if isinstance(source, Path):
        return hash_file(source)
    if hasattr(source.rows, "_fingerprint"):  # a datasets.Dataset
        return source.rows._fingerprint
    return hashlib.sha256(pickle_row(source.rows, source.name)).hexdigest()


def iter_source_rows(source: Path | Table) -> Iterator[SourceRow]:
    name = get_source_name(source)
    if isinstance(source, Path):
        rows = READERS[get_extension(source)](source)
        is_arrow = get_extension(source) in ARROW_EXTENSIONS
    else:
        rows = number_rows(name, source.rows)
        is_arrow = True
    for location, raw_row in rows:
        row = raw_row
        if is_arrow:
            row = {column: remove_null_keys(value) for column, value in raw_row.items()}
        yield SourceRow(name, location, raw_row, row)


def remove_null_keys(value: Any) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls. A template would render those."""
    if isinstance(value, dict):
        return {key: remove_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [remove_null_keys(item) for item in value]
    return value


def find_sources(data: Any, held_out: bool = False) -> Sources:
    """`held_out`: among files of several splits, select the validation or test split instead of the training split."""
    if data and not isinstance(data[0], str):
        return Sources([Table("the rows in memory", data)])
    sources = Sources()
    for name in split_data_setting(data):
        path = Path(name).expanduser()
        files = find_files(path)
        if files:
            selected = select_split(name, files, held_out)
            sources.selected += selected
            sources.other_splits += sorted(set(files) - set(selected))
        elif HUB_DATASET.fullmatch(name) and get_extension(path) not in READERS and not path.exists():
            sources.selected.append(Table(name, load_hub_dataset(name)))
        else:
            raise UserError(f"there is no data file at {name}.")
    return sources


def split_data_setting(data: str | list[str]) -> list[str]:
    if not isinstance(data, str):
        names = data
    elif os.path.exists(os.path.expanduser(data)):  # a file name may contain a comma
        names = [data]
    else:
        names = [name.strip() for name in data.split(",")]
    return [name for name in names if name]


def find_files(path: Path) -> list[Path]:
    """Return the data files that `path` names: a file, a directory or a glob."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if is_data_file(file) and not is_excluded(file, path)]
    elif path.exists():
        files = [path]
    else:
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = [file for file in matches if not is_excluded(file, root)]
    files = sorted(filter(Path.is_file, files))
    for file in files:
        if get_extension(file) not in READERS:
            raise UserError(f"{file}: data files end in {', '.join(READERS)}, with or without .gz.")
    return files


def is_data_file(path: Path) -> bool:
    """In a directory, a .txt file is more likely to be a README than a list of prompts."""
    extension = get_extension(path)
    return extension in READERS and extension != ".txt" and not DATASETS_METADATA_FILE.fullmatch(path.name)


def is_excluded(file: Path, root: Path) -> bool:
    """Whether `file`, found by searching `root`, is hidden, incomplete, or was written by a training run."""
    relative_path = file.relative_to(root)
    if any(part.startswith(".") or part.endswith(".partial") for part in relative_path.parts):
        return True
    if any(is_run_directory(root / parent) for parent in relative_path.parents[:-1]):
        return True
    return bool(relative_path.parts and RUN_ARTIFACT.fullmatch(relative_path.parts[0])) and is_run_directory(root)


def is_run_directory(directory: Path) -> bool:
    return (directory / "run.json").exists()


def select_split(name: str, files: list[Path], held_out: bool) -> list[Path]:
    """If the names of `files` mark several splits, return the files of one split. Otherwise return them all."""
    root = os.path.commonpath([file.absolute() for file in files])
    files_by_split: dict[str, list[Path]] = {}
    for file in files:
        split = detect_split(str(file.absolute().relative_to(root)))
        files_by_split.setdefault(split, []).append(file)
    if len(files_by_split) == 1 or (files_by_split.keys() == {"train", ""} and not held_out):
        return files
    preferred_splits = ("validation", "test") if held_out else ("train",)
    for split in preferred_splits:
        if split in files_by_split:
            return files_by_split[split]
    examples = format_names([split_files[0].name for split_files in files_by_split.values()])
    raise UserError(f"{name} holds several splits ({examples}). Name the files.")


def detect_split(relative_path: str) -> str:
    """Return the last split that the path names, or ""."""
    text = re.sub("(?<=[a-z])(?=[A-Z])", " ", relative_path).lower()  # separate camelCase words
    for word in reversed(re.findall("(?:held|hold)[-_ ]out|[a-z]+", text)):
        for split, pattern in SPLIT_PATTERNS.items():
            if re.fullmatch(f"({pattern})(set|data|split)?", word):
                return split
    return ""


def load_hub_dataset(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} is not a local file. To read it from the Hub, run `pip install datasets`.") from None
    match = HUB_DATASET.fullmatch(name)
    assert match
    set_request_timeout()
    try:
        return datasets.load_dataset(match["path"], match["subset"], split=match["split"] or "train")
    except Exception as error:  # datasets, the Hub client and its HTTP library have no common base class
        raise UserError(describe_dataset_error(name, match["path"], error)) from None


def describe_dataset_error(name: str, repo_id: str, error: Exception) -> str:
    """The message for an exception that `datasets.load_dataset` raised while loading `name`."""
    from datasets.exceptions import DatasetsError
    from huggingface_hub import HfApi

    if isinstance(error, DatasetsError):  # missing, gated or malformed
        return f"could not load {name}: {error} {error.__cause__ or ''}".strip()
    if isinstance(error, (ValueError, RuntimeError)):  # a wrong subset or split, or a dataset script
        return f"could not load {name}, read as owner/name[@subset][:split]: {error}"
    if type(error) in (ConnectionError, FileNotFoundError) and not getattr(error, "errno", None):
        # datasets discards the cause of a failed request, and reports HTTP 503 as a missing file. This call raises it.
        try:
            HfApi().dataset_info(repo_id)
        except Exception as cause:
            return describe_hub_error(name, cause)
    return describe_hub_error(name, error)
