"""The dataset: memory-mapped token ids and loss masks, tokenised once for all ranks and runs.

Preview what a script would train on, without loading any weights:

    python data.py config/llama.py
    python data.py sft config/llama.py --data=my.csv     # or any other script's section

A script names the kind of rows that it reads:

    dialogues   one sequence, with the loss on every assistant turn
    answers     one sequence, with the loss on the completion only
    pairs       two sequences: chosen, then rejected
    prompts     the prompt alone, at most max_len - max_new_tokens long
"""

import hashlib
import pickle
from collections.abc import Iterable
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from configurator import Config, Data, RowKind, Training, get_cli_args, iter_script_settings, load_config, parse_flag
from errors import UserError, escape_control_characters
from files import compute_hash, read_json
from formats import preview, splits
from formats.cache import detect_row_kind, fill_cache
from formats.cache_writer import ARRAY_DTYPES, METADATA_FILE
from formats.chat import ChatRenderer
from formats.sequences import Outcome
from formats.sources import find_sources
from packing import Row, Tokens
from pretrained.tokenizer import load_tokenizer

PREVIEW_STEPS = 200  # the steps over which the preview measures the prefix tree's saving


def map_array(path: Path, dtype: Any) -> np.ndarray:
    if path.stat().st_size == 0:  # an empty file cannot be memory-mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


class Dataset:
    """A subset of the rows in a token cache. formats/cache_writer.py describes its arrays."""

    def __init__(self, directory: Path, name: str) -> None:
        self.name = name
        self.metadata = read_json(directory / METADATA_FILE)
        self.arrays = {array: map_array(directory / array, dtype) for array, dtype in ARRAY_DTYPES.items()}
        self.sequence_starts = np.concatenate([[0], self.arrays["lengths"].cumsum()])
        self.row_indices = np.arange(len(self.arrays["prompt_keys"]))  # into the cache
        self.values: dict[str, np.ndarray] = {}  # [rows, sequences] each; copied into Row.values

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> Row:
        cache_index = self.row_indices[index]
        sequence_count = self.metadata["answers_per_row"]
        sequences = [self.get_sequence(cache_index * sequence_count + offset) for offset in range(sequence_count)]
        start, end = self.arrays["record_bounds"].reshape(-1, 2)[cache_index]
        record = pickle.loads(self.arrays["records"][start:end].data)
        values = {name: [number] * sequence_count for name, number in record.pop("values").items()}
        for name, array in self.values.items():
            values[name] = array[index]
        return Row(int(index), sequences, values, record)

    def get_sequence(self, sequence_index: int) -> Tokens:
        start, end = self.sequence_starts[sequence_index : sequence_index + 2]
        return Tokens(self.arrays["ids"][start:end], self.arrays["is_target"][start:end])

    def take(self, indices: Iterable[int] | None = None) -> list[Row]:
        """Return the rows at `indices`, or all rows."""
        if indices is None:
            indices = range(len(self))
        return [self[index] for index in indices]

    def subset(self, selection: np.ndarray) -> "Dataset":
        """`selection` is a boolean mask or an array of indices."""
        subset = copy(self)
        subset.row_indices = self.row_indices[selection]
        subset.values = {}
        return subset

    @property
    def prompt_keys(self) -> np.ndarray:
        """[rows] a uint64 hash of each row's prompt."""
        return self.arrays["prompt_keys"][self.row_indices]

    def get_prompt_keys(self) -> list[str]:
        """Return the distinct prompt keys in the form that a run stores, and passes to load_data when it resumes."""
        return splits.encode_keys(self.prompt_keys)

    @property
    def tokens_per_row(self) -> float:
        return len(self.arrays["ids"]) / len(self.arrays["prompt_keys"])

    def digest(self) -> str:
        """Hash the tokens and the choice of rows. Stored runs depend on this value."""
        return compute_hash(self.metadata["digest"], hashlib.sha256(self.row_indices.data).hexdigest())

    def summary(self) -> str:
        """Describe in one line how the data was read. Safe to print, although it quotes column names."""
        metadata = self.metadata
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in metadata["outcome_counts"].items())
        details = [f"shape: {', '.join(metadata['shapes'])}"]
        if metadata["truncated_target_count"]:
            share = metadata["truncated_target_count"] / metadata["target_token_count"]
            details.append(f"max_len cuts {share:.1%} of the target tokens")
        if metadata["unused_columns"]:
            details.append(f"other columns: {', '.join(metadata['unused_columns'])}")
        if metadata["dropped_reasoning_count"]:
            row_count = metadata["dropped_reasoning_count"]
            details.append(f"the template drops the reasoning of earlier turns in {row_count:,}")
        return escape_control_characters(f"{counts} ({'; '.join(details)})")

    def check_kept(self, cfg: Config) -> None:
        """Reject data of which more than half was dropped."""
        if len(self.arrays["dropped_prompt_keys"]) <= len(self.arrays["prompt_keys"]):
            return
        counts = self.metadata["outcome_counts"]
        main_cause = max((Outcome.EMPTY, Outcome.TOO_LONG, Outcome.IDENTICAL), key=lambda cause: counts.get(cause, 0))
        raise UserError(
            f"most rows would be dropped, with max_len={cfg.max_len}: {self.summary()}. "
            f"One is at {self.metadata['first_locations'][main_cause]}. "
            "Preview them with data.py. Raise max_len, or skip them with map_row."
        )


def load_chat(cfg: Config) -> ChatRenderer:
    return ChatRenderer(load_tokenizer(cfg.model), cfg.chat_template, cfg.template_date, cfg.chat_template_kwargs)


def prepare_dataset(data: Data, cfg: Config, chat: ChatRenderer, kind: RowKind, held_out: bool = False) -> Dataset:
    """Tokenise `data`, or open its cache. `held_out` selects the validation split of a directory or glob."""
    sources = find_sources(data, held_out)
    try:
        dataset = Dataset(fill_cache(sources, cfg, chat, kind), escape_control_characters(str(sources)))
    except OSError as error:
        raise UserError(f"cannot read {sources}, or write to cache_dir={cfg.cache_dir}: {error}") from None
    if not dataset:
        raise UserError(f"no rows are left in {sources}, with max_len={cfg.max_len}: {dataset.summary()}.")
    return dataset


def load_data(
    cfg: Config, chat: ChatRenderer, kind: RowKind, split_kept: bool = False, held_out_keys: list[str] | None = None
) -> tuple[Dataset, Dataset]:
    """Return the training rows and the held-out rows. The latter are empty without eval_data or eval_fraction.

    `split_kept`: choose held-out prompts among the kept rows only, as format 1 runs did.
    `held_out_keys`: the get_prompt_keys() of a stored run's held-out rows, to hold out exactly those again.
    """
    if not cfg.data:
        raise UserError("no data is set. Pass --data=FILE, or a config such as config/llama.py.")
    dataset = prepare_dataset(cfg.data, cfg, chat, kind)
    if cfg.eval_data:
        return dataset, prepare_dataset(cfg.eval_data, cfg, chat, kind, held_out=True)
    if not cfg.eval_fraction and not held_out_keys:
        return dataset, dataset.subset(np.arange(0))

    if held_out_keys is None:
        is_held_out = np.isin(dataset.prompt_keys, select_held_out_keys(cfg, dataset, split_kept))
        is_training = ~is_held_out
        if not is_held_out.any():
            raise UserError(f"every row that eval_fraction={cfg.eval_fraction} holds out was dropped. Raise it.")
    else:
        is_training, is_held_out = restore_split(cfg, dataset, held_out_keys)
    if not is_training.any():
        prompt_count = len(np.unique(dataset.prompt_keys))
        raise UserError(f"eval_fraction={cfg.eval_fraction} leaves none of the {prompt_count} prompt(s) to train on.")
    return dataset.subset(is_training), dataset.subset(is_held_out)


def select_held_out_keys(cfg: Config, dataset: Dataset, split_kept: bool = False) -> np.ndarray:
    keys = dataset.prompt_keys
    if not split_kept:  # scripts drop different rows, and must still hold out the same prompts
        keys = np.concatenate([keys, dataset.arrays["dropped_prompt_keys"]])
    if cfg.split_seed is None:
        return splits.select_by_hash(keys, cfg.eval_fraction)
    return splits.select_by_permutation(keys, cfg.eval_fraction, cfg.split_seed)


def restore_split(cfg: Config, dataset: Dataset, held_out_keys: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the training rows and of the held-out rows of a resumed run, whose data may have grown."""
    is_held_out = np.isin(dataset.prompt_keys, splits.decode_keys(held_out_keys))
    if not is_held_out.any():
        raise UserError(
            f"eval_fraction={cfg.eval_fraction}, but {dataset.name} has no prompt that the stored run held out, and "
            "the run may have trained on the others. Set eval_data instead of eval_fraction."
        )
    is_training = ~is_held_out
    if cfg.eval_fraction and cfg.split_seed is None:
        # eval.py will hold out new prompts by their hash, so those must not be trained on either.
        is_training &= ~np.isin(dataset.prompt_keys, select_held_out_keys(cfg, dataset))
    return is_training, is_held_out


def describe_datasets(cfg: Config, train: Dataset, held_out: Dataset) -> str:
    lines = [f"data: {train.name}: {train.summary()}"]
    if cfg.eval_data:
        lines.append(f"eval_data: {held_out.name}: {held_out.summary()}")
    elif held_out:
        lines.append(f"held out of these: {len(held_out):,} rows")
        unused_count = len(train.arrays["prompt_keys"]) - len(train) - len(held_out)
        if unused_count:
            lines.append(f"note: {unused_count:,} more rows fall in eval_fraction, and are not trained on")
    leaked_count = np.isin(held_out.prompt_keys, train.prompt_keys).sum()
    if leaked_count:
        lines.append(f"note: {leaked_count:,} evaluation rows have a prompt that is also in the training data")
    return "\n".join(lines)


def load_preview_config(args: list[str]) -> Training:
    """Load the settings of the script whose section is args[0], or else of the first script that suits the data."""
    schemas = [schema for schema in iter_script_settings() if issubclass(schema, Training)]
    for schema in schemas:
        if args and args[0] == schema.section:
            return load_config(schema, args[1:], check=False)
    common_args = [arg for arg in args if not arg.startswith("-") or parse_flag(arg)[0] in Training.names()]
    kind = detect_row_kind(load_config(Training, common_args))
    return load_config(next(schema for schema in schemas if schema.rows == kind), args, check=False)


def main() -> None:
    cfg = load_preview_config(get_cli_args())
    chat = load_chat(cfg)
    train, held_out = load_data(cfg, chat, cfg.rows)
    print(f"as read for {cfg.section}\n{describe_datasets(cfg, train, held_out)}")
    for outcome, location in train.metadata["first_locations"].items():
        if outcome != Outcome.KEPT:
            print(f"  first row {outcome}: {escape_control_characters(location)}")
    for row in train.take(range(min(cfg.show_samples, len(train)))):
        print(preview.format_row(row, chat.tokenizer))

    print(f"\n{preview.format_length_histogram(train.arrays['untruncated_lengths'])}")
    if cfg.rows == "pairs":
        print(preview.format_length_bias(train.arrays["lengths"].reshape(-1, 2)[train.row_indices]))
    steps = cfg.replace(max_steps=PREVIEW_STEPS).plan(len(train))
    print(preview.format_tree_savings([train.take(step.indices) for step in steps]))


if __name__ == "__main__":
    main()
