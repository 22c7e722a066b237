"""Resolve a model name to a local directory, downloading it from the Hugging Face Hub if necessary.

A Hub name is `org/name` or `org/name@revision`, where the revision is a branch, a tag or a commit.
"""

from functools import cache
from pathlib import Path
from typing import Any

from errors import UserError
from files import read_json

# Copied into an export for other programs. Nothing here reads them.
SLOW_TOKENIZER_FILES = ["added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *SLOW_TOKENIZER_FILES,
]
CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "adapter_config.json",
    "base_model.json",
    "quantization.json",
]
WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors"]

# Hub name as given -> commit.
PINNED_COMMITS: dict[str, str] = {}
RESOLVED_COMMITS: dict[str, str] = {}


def pin_commits(commits: dict[str, str]) -> None:
    """Resolve these Hub names to these commits from now on, and forget earlier resolutions."""
    PINNED_COMMITS.clear()
    PINNED_COMMITS.update(commits)
    RESOLVED_COMMITS.clear()


def get_resolved_commits() -> dict[str, str]:
    """The commit of each Hub name that has been resolved since `pin_commits`."""
    return dict(RESOLVED_COMMITS)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `org/name@revision`. A local directory has no revision, even if its path contains `@`."""
    if Path(name).expanduser().is_dir():
        return name, None
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def pin_revision(name: str) -> str:
    """A name that means the same model later and from any working directory: an absolute path, or `org/name@commit`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    repo_id, _ = split_revision(name)
    snapshot = resolve_model_directory(name, with_weights=False)
    return f"{repo_id}@{snapshot.name}"


def read_base_model_name(directory: Path) -> str:
    """The base model of the adapter in `directory`, with its revision if it has one. Empty if it is not an adapter."""
    adapter_config = read_json(directory / "adapter_config.json")
    name = adapter_config.get("base_model_name_or_path") or ""
    revision = adapter_config.get("revision")
    if revision and not Path(name).expanduser().is_dir():
        return f"{name}@{revision}"
    return name


def resolve_model_directory(name: str, with_weights: bool) -> Path:
    """A local directory unchanged, or the cached snapshot of a Hub model."""
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "run.json").exists():
            raise UserError(f"{name} is a run's output directory. Its model is {path / 'final'}.")
        if (path / "state.json").exists() and (path / ".metadata").exists():
            raise UserError(f"{name} is a checkpoint. Run `python export.py {name} exported`, and use exported/final.")
        return path

    repo_id, revision = split_revision(name)
    # The config and the weights are downloaded separately, and must come from one commit.
    revision = RESOLVED_COMMITS.get(name) or PINNED_COMMITS.get(name) or revision
    try:
        snapshot = download_snapshot(repo_id, revision, with_weights)
    except UserError:
        raise
    except Exception as error:  # huggingface_hub lets the exceptions of its HTTP and Xet clients through
        raise UserError(describe_hub_error(name, error)) from None
    RESOLVED_COMMITS[name] = snapshot.name  # the cache names a snapshot by its commit
    return snapshot


@cache
def download_snapshot(repo_id: str, revision: str | None, with_weights: bool) -> Path:
    # A slow import, which a local model does not need.
    from huggingface_hub import HfApi, errors, snapshot_download, utils

    class DelayedProgressBar(utils.tqdm):
        """Stays hidden if the files are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **(options | {"delay": 2}))

    utils.logging.set_verbosity_error()
    set_request_timeout()
    patterns = TOKENIZER_FILES + CONFIG_FILES
    if with_weights:
        patterns += WEIGHT_FILES
    try:
        path = snapshot_download(repo_id, revision=revision, allow_patterns=patterns, tqdm_class=DelayedProgressBar)
    except errors.IncompleteSnapshotError:
        # The Hub is unreachable, but the cache may lack only files that nothing here reads.
        path = snapshot_download(
            repo_id, revision=revision, allow_patterns=patterns, ignore_patterns=SLOW_TOKENIZER_FILES
        )

    snapshot = Path(path)
    if with_weights and not any(snapshot.glob("*.safetensors")):
        # snapshot_download returns a partial snapshot if the Hub is unreachable. This call raises the cause.
        HfApi().model_info(repo_id, revision=revision)
        raise UserError(f"the Hub model {repo_id} has no safetensors weights.")
    return snapshot


def set_request_timeout() -> None:
    """huggingface_hub's API calls have no timeout, so a Hub that accepts a connection could block a run for ever."""
    from huggingface_hub import get_session

    request_hooks = get_session().event_hooks["request"]
    if add_default_timeout not in request_hooks:
        request_hooks.append(add_default_timeout)


def add_default_timeout(request: Any) -> None:
    from huggingface_hub import constants

    timeouts = request.extensions["timeout"]  # seconds for each of connect, read, write and pool
    for phase, seconds in timeouts.items():
        if seconds is None:
            timeouts[phase] = constants.HF_HUB_ETAG_TIMEOUT


def describe_hub_error(name: str, error: BaseException) -> str:
    """The message for an exception that huggingface_hub raised while fetching `name`."""
    from huggingface_hub import errors

    # "Not in the cache" wraps the reason why the Hub could not be asked.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__

    if isinstance(error, errors.HFValidationError):
        return f"there is no directory {name}, and that is not a valid Hub name."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its licence on huggingface.co, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name}: the Hub has this repository, but not this revision."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a local path nor on the Hub. Check its spelling; if it is private, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} is not fully cached, and HF_HUB_OFFLINE is set. Unset it to download the missing files."
    if isinstance(error, errors.HfHubHTTPError):
        status = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
        if error.response.status_code in (401, 403):
            return f"could not download {name}: the Hub returned {status}. Run `hf auth login`."
        return f"could not download {name}: the Hub returned {status}. Run the same command again later."
    if isinstance(error, OSError) and error.errno:
        return f"could not write {name} to the Hugging Face cache: {error}. HF_HOME sets its location."
    return (
        f"could not download {name} from the Hub ({type(error).__name__}: {error}). "
        "Check the network, then run the same command."
    )
