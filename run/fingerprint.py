"""A run's fingerprint: its settings, models, data and code, in a form that can be stored and compared."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator import Config, affects_fingerprint
from data import Dataset
from files import SOURCE_ROOT, hash_files
from pretrained.hub import read_base_model_name
from run.object_hash import UNKNOWN_HASH, hash_object
from run.redaction import redact_source, redact_value
from run.source_files import collect_source_files, get_git_commit
from run.stored_run import StoredRun


@dataclass
class Fingerprint:
    settings: dict[str, Any]  # config.json
    digests: dict[str, str]  # of the script's name, the models and the data, by their keys in run.json
    code_hashes: dict[str, str]  # by file path
    user_sources: dict[Path, str]  # the redacted text of the script, the configs and the user's modules
    git_commits: dict[str, str]


def compute_fingerprint(cfg: Config, script: Path, config_paths: list[Path], digests: dict[str, str]) -> Fingerprint:
    """`digests` covers the policy and the data. Call this before any step, since a hook may change its own state."""
    hooks = [value for _, value in iter_setting_values(cfg) if callable(value)]
    entry_paths = {path.resolve() for path in (script, *config_paths)}
    code_hashes = {}
    user_sources = {}
    for path, source_file in collect_source_files(script, config_paths, hooks).items():
        is_project_file = path.is_relative_to(SOURCE_ROOT)
        if source_file.code_hash:
            name = path.relative_to(SOURCE_ROOT) if is_project_file else path
            code_hashes[str(name)] = source_file.code_hash
        if path in entry_paths or not is_project_file:
            user_sources[path] = redact_source(source_file.text)
    git_commits = {"commit": get_git_commit(SOURCE_ROOT), "script's commit": get_git_commit(script.parent)}
    digests = digests | hash_other_models(cfg)
    return Fingerprint(serialize_settings(cfg), digests, code_hashes, user_sources, git_commits)


def get_data_digests(train: Dataset, held_out: Dataset) -> dict[str, str]:
    return {
        "tokenised data": train.digest(),
        "tokenised eval_data": held_out.digest() if held_out else "",
        "content of the rows": train.metadata["columns"],
        "output of map_row": train.metadata["mapped_rows_digest"],
    }


def serialize_settings(cfg: Config) -> dict[str, Any]:
    """Return the settings for config.json and wandb, with no secrets and no data rows."""
    settings = {}
    for name in cfg.names():
        value = getattr(cfg, name)
        if name in ("data", "eval_data") and value and isinstance(value[0], dict):
            value = f"{len(value)} rows in memory"
        settings[name] = serialize_setting(value)
    return redact_value(settings)


def serialize_setting(value: Any) -> Any:
    """Return a JSON value. A function or another object becomes its name and a hash of the data that it holds."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [serialize_setting(item) for item in value]
    if isinstance(value, dict):
        return {str(serialize_setting(key)): serialize_setting(item) for key, item in value.items()}
    return f"{getattr(value, '__name__', type(value).__name__)}@{hash_object(value)}"


def iter_setting_values(cfg: Config) -> Iterator[tuple[str, Any]]:
    """Yield (setting name, value), with a list's items and a dict's keys one at a time."""
    for name, value in cfg:
        if isinstance(value, list | dict):
            yield from ((name, item) for item in value)
        else:
            yield name, value


def iter_setting_paths(cfg: Config) -> Iterator[tuple[str, Path]]:
    """Yield (setting name, path) for each string that names an existing input file or directory."""
    for name, value in iter_setting_values(cfg):
        if not isinstance(value, str) or not value or name == "out_dir":
            continue
        try:
            path = Path(value.partition(":")[0]).expanduser()  # a reward model may be followed by :label
            exists = path.exists()
        except (OSError, ValueError, RuntimeError):  # the string is not a valid path
            continue
        if exists:
            yield name, path


def list_model_directories(directory: Path) -> list[Path]:
    """Return `directory` and, if it holds an adapter, its base model's directory."""
    base_name = read_base_model_name(directory)
    if not base_name:
        return [directory]
    return [directory, Path(base_name)]


def hash_other_models(cfg: Config) -> dict[str, str]:
    """Hash each local model that a setting names beside the policy, such as a reward model or a teacher."""
    files_by_setting: dict[str, list[Path]] = {}
    for name, path in iter_setting_paths(cfg):
        if name in ("model", "data", "eval_data", "cache_dir") or not any(path.glob("*config.json")):
            continue
        for directory in list_model_directories(path):
            files_by_setting.setdefault(name, []).extend(sorted(filter(Path.is_file, directory.glob("*"))))
    return {f"model in {name}": hash_files(paths) for name, paths in files_by_setting.items()}


def list_differences(cfg: Config, stored: StoredRun, fingerprint: Fingerprint) -> list[str]:
    """Describe each way in which this run differs from the stored one. What cannot be compared counts as different."""
    differences = list_setting_differences(cfg, stored, fingerprint)
    for name, digest in fingerprint.digests.items():
        if stored.record.get(name, digest) != digest:  # an older release that lacks the key also differs in its code
            differences.append(f"the {name} has changed")

    if "code" not in stored.record:
        return [*differences, "the stored run has no record of its code"]
    # Files are matched by content, so that one may be renamed or moved.
    stored_hashes = stored.record["code"]
    changed_hashes = set(stored_hashes.values()) ^ set(fingerprint.code_hashes.values())
    all_files = [*stored_hashes.items(), *fingerprint.code_hashes.items()]
    changed_files = sorted({name for name, code_hash in all_files if code_hash in changed_hashes})
    if changed_files:
        differences.append(f"the code has changed in {', '.join(changed_files)}")
    return differences


def list_setting_differences(cfg: Config, stored: StoredRun, fingerprint: Fingerprint) -> list[str]:
    stored_settings = redact_value(stored.settings)  # earlier releases hid only top-level secrets
    differences = []
    for name, value in fingerprint.settings.items():
        field = type(cfg).model_fields[name]
        if not affects_fingerprint(field):
            continue
        # A setting that is newer than the stored run had its default there.
        stored_value = stored_settings.get(name, serialize_setting(field.default))
        if f'@{UNKNOWN_HASH}"' in json.dumps(value):
            differences.append(f"{name} holds an object that cannot be compared")
        elif stored_value != value:
            differences.append(f"{name} was {stored_value!r} and is now {value!r}")
    return differences
