"""Find or build the token cache of a `data` setting. It is written once, for all ranks and runs."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import tokenizers
from filelock import FileLock

from configurator import Config, RowKind
from errors import UserError
from files import atomic_write, compute_hash, hash_files, read_json, remove_path
from formats.cache_writer import METADATA_FILE, CacheWriter, MappedRow, get_file_sizes
from formats.chat import ChatRenderer
from formats.rows import parse_prompt_row, parse_row
from formats.sources import Sources, find_sources, pickle_row
from pretrained import tokenizer


def seed_global_generators(seed: int, *stream: int) -> None:
    """Seed the generators that users' code draws from. This project's code uses explicit generators only."""
    import torch  # only here, so that reading data does not wait for the import

    if stream:
        seed = int(np.random.SeedSequence((seed, *stream)).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def iter_mapped_rows(sources: Sources, cfg: Config) -> Iterator[MappedRow]:
    if cfg.map_row:
        seed_global_generators(cfg.seed)  # a random map_row must give the same rows on every rank and at every start
    for source in sources.iter_rows():
        row = source.row
        if cfg.map_row:
            try:
                row = cfg.map_row(dict(row))
            except Exception as error:
                raise UserError(f"{source.location}: map_row raised {type(error).__name__}: {error}") from None
        yield MappedRow(source, row)


def detect_row_kind(cfg: Config) -> RowKind:
    """Return the kind that suits the first row, by its number of completions."""
    kind_by_completion_count: list[RowKind] = ["prompts", "dialogues", "pairs"]
    for mapped in iter_mapped_rows(find_sources(cfg.data or []), cfg):
        if mapped.row is None:
            continue
        try:
            example, _ = parse_row(mapped.row)
        except UserError as error:
            with suppress(UserError):  # a row whose other columns are for a reward
                if not parse_prompt_row(mapped.row)[0].completions:
                    return "prompts"
            raise UserError(f"{mapped.source.location}: {error}") from None
        return kind_by_completion_count[len(example.completions)]
    return "dialogues"


def get_source_files() -> list[Path]:
    """Return the code that determines a cache's content. It is hashed into the key."""
    formats_directory = Path(__file__).parent
    root = formats_directory.parent
    return [*sorted(formats_directory.glob("*.py")), Path(tokenizer.__file__), root / "packing.py", root / "files.py"]


def hash_mapped_rows(sources: Sources, cfg: Config) -> str:
    """map_row can depend on any state, so the key covers its results rather than its code."""
    digest = hashlib.sha256()
    if cfg.map_row:
        for mapped in iter_mapped_rows(sources, cfg):
            digest.update(pickle_row(mapped.row, mapped.source.location))
    return digest.hexdigest()


def fill_cache(sources: Sources, cfg: Config, chat: ChatRenderer, kind: RowKind) -> Path:
    """Return the directory that holds the tokens of `sources`, writing it if it is missing or damaged."""
    max_len = cfg.max_len
    if kind == "prompts":
        max_len -= cfg.max_new_tokens
    data_key = [sources.compute_digest(), hash_mapped_rows(sources, cfg)]
    code_key = [hash_files(get_source_files()), tokenizers.__version__]
    key = compute_hash(data_key, code_key, chat.digest(), max_len, kind, cfg.columns, cfg.runs_episodes())

    directory = Path(cfg.cache_dir).expanduser() / "data" / key
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):  # the first rank to acquire the lock writes the cache
        if not is_cache_complete(directory):
            remove_path(directory)
            with atomic_write(directory) as partial_directory:
                partial_directory.mkdir()
                writer = CacheWriter(chat, kind, max_len, cfg.columns, split_by_row=cfg.runs_episodes())
                writer.write(partial_directory, iter_mapped_rows(sources, cfg))
    return directory


def is_cache_complete(directory: Path) -> bool:
    try:
        return read_json(directory / METADATA_FILE).get("file_sizes") == get_file_sizes(directory)
    except (OSError, UserError):
        return False
