"""Checkpoints on torch.distributed.checkpoint: the trained weights, the optimizers' state and a state.json."""

import pickle
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from errors import UserError
from files import atomic_remove, atomic_write, read_json, remove_path, write_json
from model import Transformer
from run.optimizer_state import OptimizerState
from run.rank0 import make_write_error, write_on_rank0

FORMAT_VERSION = 2
# torch stores a checkpoint's index as a pickle, which could run any code. An index of tensors needs only these names.
ALLOWED_INDEX_GLOBALS = {
    "torch": {"Size", "float32", "float64", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # one process is a normal case here


def list_checkpoints(directory: Path, prefix: str = "") -> list[Path]:
    """Return the complete checkpoints named `<prefix>step_N`, oldest first."""
    paths = [path for path in directory.glob("*") if re.fullmatch(rf"{prefix}step_\d+", path.name)]
    return sorted(paths, key=get_checkpoint_step)


def get_checkpoint_step(path: Path) -> int:
    return int(path.name.rpartition("_")[2])


def read_state(path: Path) -> dict[str, Any]:
    """Return the state.json of the checkpoint at `path`."""
    state = read_json(path / "state.json")
    if "format_version" not in state:
        raise UserError(f"{path} is not a checkpoint. Those are in a run's checkpoints/ directory.")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {state['format_version']}, which needs a newer nanoalign.")
    return state


class RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED_INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which is not a part of a checkpoint")
        return super().find_class(module, name)


def make_read_error(path: Path, cause: BaseException) -> UserError:
    return UserError(f"could not read {path} ({cause}). Move it away to resume from the previous checkpoint.")


def get_first_failure(error: Any) -> BaseException:
    """Return the exception behind a `CheckpointException`, which wraps one for each failed rank."""
    exception, _traceback = next(iter(error.failures.values()))
    return exception


def read_index(path: Path) -> Any:
    try:
        with (path / ".metadata").open("rb") as file:
            return RestrictedUnpickler(file).load()
    except Exception as error:  # a corrupt pickle can raise any type of error
        raise make_read_error(path, error) from None


def load_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place from the checkpoint at `path`, however they are sharded now."""
    import torch.distributed.checkpoint as dcp

    index = read_index(path)

    class RestrictedReader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **options: Any) -> Any:
            return index

    try:
        dcp.load(tensors, storage_reader=RestrictedReader(path))
    except dcp.CheckpointException as error:
        raise make_read_error(path, get_first_failure(error)) from None


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    """Every rank writes its shards. `path` appears only when all have."""
    import torch.distributed.checkpoint as dcp

    with ExitStack() as transaction:

        def begin_write() -> Path:
            for leftover in path.parent.glob("*step_*.partial"):  # from a killed save
                remove_path(leftover)
            return transaction.enter_context(atomic_write(path))

        def commit_write() -> None:
            write_json(partial / "state.json", state | {"format_version": FORMAT_VERSION})
            transaction.close()

        partial = write_on_rank0(path, begin_write)
        try:
            dcp.save(tensors, checkpoint_id=partial)
        except dcp.CheckpointException as error:
            raise make_write_error(path, get_first_failure(error)) from None
        write_on_rank0(path, commit_write)


class Checkpoints:
    """A run's checkpoints/ directory. Frozen weights are not saved: they are read again from the base model."""

    def __init__(self, directory: Path, model: Transformer, optimizers: list[Optimizer]) -> None:
        self.directory = directory
        self.model = model
        self.optimizer_state = OptimizerState(model, optimizers)

    def get_weights(self) -> dict[str, Tensor]:
        parameters = self.model.get_trainable_parameters()
        return {f"model.{name}": parameter.detach() for name, parameter in parameters.items()}

    def save(self, state: dict[str, Any], keep_count: int) -> Path:
        """Write a resumable checkpoint, then remove all but the newest `keep_count`."""
        path = self.directory / f"step_{state['step']:06d}"
        tensors = self.get_weights() | self.optimizer_state.get_tensors()
        write_checkpoint(path, tensors, state | {"optimizer": self.optimizer_state.get_values()})
        self.remove_checkpoints(list_checkpoints(self.directory)[:-keep_count])
        return path

    def save_best(self, state: dict[str, Any]) -> None:
        """Replace the best checkpoint, which holds only weights and is never resumed from."""
        path = self.directory / f"best_step_{state['step']:06d}"
        write_checkpoint(path, self.get_weights(), state)
        self.remove_checkpoints([other for other in list_checkpoints(self.directory, "best_") if other != path])

    def remove_checkpoints(self, paths: list[Path]) -> None:
        def remove_all() -> None:
            for path in paths:
                atomic_remove(path)

        write_on_rank0(self.directory, remove_all)

    def load(self, path: Path, stored_shapes: dict[str, list[int]], values: dict[str, Any]) -> None:
        """`values` is the optimizers' state in state.json."""
        self.check_shapes(path, stored_shapes)
        mismatched_names = self.optimizer_state.allocate({*read_index(path).state_dict_metadata, *values})
        if mismatched_names:
            raise UserError(f"{path} was saved by another kind of optimizer: only one has {min(mismatched_names)}.")
        load_tensors(path, self.get_weights() | self.optimizer_state.get_tensors())
        self.optimizer_state.set_values(values)

    def check_shapes(self, path: Path, stored_shapes: dict[str, list[int]]) -> None:
        shapes = {name: list(parameter.shape) for name, parameter in self.model.get_trainable_parameters().items()}
        for name in [*shapes, *stored_shapes]:
            if stored_shapes.get(name) != shapes.get(name):
                raise UserError(
                    f"checkpoint {path}: {name} has shape {stored_shapes.get(name)}, expected {shapes.get(name)}. "
                    "Check model, lora_rank and lora_targets."
                )
