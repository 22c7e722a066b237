"""Load a script's settings from Python config files and flags. config_schema.py declares the shared settings.

Later sources win: the defaults, each config file's top level, that file's section for the script, the command line.
One config file can serve every script, so a name is an error only if no script accepts it.
"""

import ast
import difflib
import inspect
import json
import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo

from config_schema import (
    Config,
    Data,
    Function,
    RolloutShape,
    RowKind,
    Sampling,
    Training,
    affects_fingerprint,
    setting,
)
from errors import UserError, excepthook, suggest_name

__all__ = [
    "Args",
    "Config",
    "Data",
    "Function",
    "RolloutShape",
    "RowKind",
    "Sampling",
    "Training",
    "affects_fingerprint",
    "load_config",
    "setting",
]

ROOT = Path(__file__).parent
Args = Sequence[str | dict[str, Any]]  # config paths and flags; from Python, also dicts of settings
SCRIPT_HELP_TITLE = "This script"

# For the error message about a setting that was copied from a TRL config.
TRL_SETTING_NAMES = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "output_dir": "out_dir",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_schedule",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size, over all ranks",
    "gradient_accumulation_steps": "derived from batch_size and micro_batch_tokens",
    "gradient_checkpointing": "ac_mode",
    "max_grad_norm": "grad_clip",
    "max_length": "max_len",
    "max_completion_length": "max_new_tokens",
    "num_generations": "num_samples",
    "num_iterations": "rollout_epochs",
    "steps_per_generation": "rollout_batches",
    "reward_funcs": "reward",
    "loss_type": "loss",
    "optim": "optimizer",
    "bf16": "dtype",
    "lora_r": "lora_rank",
    "use_peft": "lora_rank",
    "lora_target_modules": "lora_targets",
    "chat_template_path": "chat_template",
    "torch_compile": "compile",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "save_total_limit": "keep_checkpoints",
    "report_to": "wandb_project",
}


def load_config[S: Config](schema: type[S], args: Args, script: str = "", check: bool = True) -> S:
    """Build `schema` from the config files and flags in `args`. `script` is the path of the script that declares it."""
    script_directories = [Path(script).parent] if script else []
    settings: dict[str, Any] = {}
    for config_name in get_config_paths(args):
        schema, file_settings = read_config_file(schema, config_name, script_directories)
        settings |= file_settings

    if "--help" in args or "-h" in args:
        print(sys.modules["__main__"].__doc__)
        print(format_help(schema))
        sys.exit()

    flags = read_flags(schema, args)
    cfg = schema(**(settings | flags))
    if check:
        cfg.check()
        for name, reason in cfg.get_ignored_settings().items():
            if flags.get(name):
                raise UserError(f"--{name} would be ignored, since {reason}.")
    return cfg


def validate_value(schema: type[Config], name: str, value: Any, origin: str) -> Any:
    """Return the normalized value, or raise a UserError that begins with `origin`, the file or flag that gave it."""
    value = normalize_value(value)
    try:
        schema(**{name: value})
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"{origin}: {name}: {reason}, not {repr(value)[:80]}.") from None
    return value


def normalize_value(value: Any) -> Any:
    """Convert paths to strings, and tuples and `datasets.Dataset`s to lists."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple) or hasattr(value, "column_names"):
        return [normalize_value(item) for item in value]
    return value


def describe_unknown_name(name: str, origin: str, known_names: Sequence[str], fallback_hint: str = "") -> str:
    if name in TRL_SETTING_NAMES:
        hint = f" Here that is {TRL_SETTING_NAMES[name]}."
    else:
        hint = suggest_name(name, known_names) or fallback_hint
    return f"{origin}: {name} is not a setting.{hint}"


# The command line


def get_cli_args() -> list[str]:
    """Return this process's arguments, and from now on print a UserError as one message without a traceback."""
    sys.excepthook = excepthook
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return sys.argv[1:]


def read_flags(schema: type[Config], args: Args) -> dict[str, Any]:
    flags = {}
    for arg in args:
        if isinstance(arg, dict):
            for name, value in arg.items():
                flags[name] = select_flag_value(schema, name, [value])
        elif arg.startswith("-"):
            name, candidate_values = parse_flag(arg)
            flags[name] = select_flag_value(schema, name, candidate_values)
    return flags


def parse_flag(flag: str) -> tuple[str, list[Any]]:
    """Split --name=value into the name and its candidate values: a Python literal, a string, a list a,b,c, JSON."""
    name, separator, text = flag.removeprefix("--").partition("=")
    name = name.replace("-", "_")
    if not separator:
        return name, [True]

    candidate_values: list[Any] = [text, text.split(",")]
    with suppress(ValueError, SyntaxError):
        literal = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        candidate_values = [literal, *candidate_values, [literal]]
    with suppress(ValueError):
        candidate_values.append(json.loads(text))
    return name, candidate_values


def select_flag_value(schema: type[Config], name: str, candidate_values: list[Any]) -> Any:
    """The first candidate that is valid for the setting. If none is, raise the error of the first."""
    if name not in schema.names():
        if any(name in other.names() for other in iter_script_settings()):
            raise UserError(f"--{name} is another script's setting, and this one would ignore it. See --help.")
        raise UserError(describe_unknown_name(name, "command line", schema.names()))

    errors = []
    for value in candidate_values:
        try:
            return validate_value(schema, name, value, "command line")
        except UserError as error:
            errors.append(error)
    raise errors[0]


def group_settings(schema: type[Config]) -> dict[str, list[str]]:
    """Help title -> setting names. A setting belongs to the most derived class that declares it or sets its default."""
    groups: dict[str, list[str]] = {SCRIPT_HELP_TITLE: []}
    remaining_names = set(schema.names())
    for group_class in schema.__mro__:
        title = vars(group_class).get("help_title") or SCRIPT_HELP_TITLE
        for name in inspect.get_annotations(group_class):
            if name in remaining_names:
                remaining_names.remove(name)
                groups.setdefault(title, []).append(name)
    return {title: names for title, names in groups.items() if names}


def format_help(schema: type[Config]) -> str:
    lines = []
    for title, names in group_settings(schema).items():
        lines.append(f"{title}:")
        for name in names:
            field = schema.model_fields[name]
            flag = f"--{name}={field.default!r}"
            lines.append(f"  {flag:<34}  {field.description or ''}")
        lines.append("")
    return "\n".join(lines)


# Config files


def get_config_paths(args: Args) -> list[str]:
    return [arg for arg in args if isinstance(arg, str) and not arg.startswith("-")]


def find_config(name: str) -> Path:
    """Look in the working directory, then among the configs that ship with the code."""
    path = Path(name)
    if not path.exists():
        path = ROOT / name
    if not path.is_file():
        raise UserError(f"config file {name} does not exist. Settings are written --name=value.")
    return path


def read_config_file[S: Config](
    schema: type[S], config_name: str, script_directories: list[Path]
) -> tuple[type[S], dict[str, Any]]:
    """Return `schema` extended by the file's `name = setting(...)` declarations, and the file's values for it."""
    path = find_config(config_name)
    directories = [*script_directories, path.parent]
    variables = run_config_file(path)

    declared_fields = {name: value for name, value in variables.items() if isinstance(value, FieldInfo)}
    schema = extend_schema(schema, declared_fields)
    helper_names = find_helper_functions(schema, variables, path.read_text(encoding="utf-8"))

    top_level_values = {}
    section_settings = {}
    for name, value in variables.items():
        if name in declared_fields or name in helper_names:
            continue
        origin = f"{config_name}, section {name}"
        if isinstance(value, dict) and name == schema.section:
            section_settings = select_settings(schema, value, origin, directories)
            continue
        other_schema = None
        if isinstance(value, dict) and name not in schema.names():
            other_schema = find_section_schema(name, directories)
        if other_schema:  # another script's section is validated too, so that a typo shows in the first run
            select_settings(extend_schema(other_schema, declared_fields), value, origin, directories)
        else:
            top_level_values[name] = value
    return schema, select_settings(schema, top_level_values, config_name, directories) | section_settings


def run_config_file(path: Path) -> dict[str, Any]:
    """Execute a config file, and return its public variables other than modules and `__future__` features."""
    variables = {}
    for name, value in runpy.run_path(str(path)).items():
        if not name.startswith("_") and not inspect.ismodule(value) and name != "annotations":
            variables[name] = value
    return variables


def extend_schema[S: Config](schema: type[S], fields: dict[str, FieldInfo]) -> type[S]:
    """A subclass with these additional settings, each of the type of its default."""
    if not fields:
        return schema
    definitions: dict[str, Any] = {name: (type(field.default), field) for name, field in fields.items()}
    return create_model(schema.__name__, __base__=schema, **definitions)


def find_helper_functions(schema: type[Config], variables: dict[str, Any], source: str) -> set[str]:
    """The names of a config file's callables that are not hooks.

    An unreferenced function whose name resembles a hook's is a typo. It is left out, and so reported as unknown.
    """
    hook_names = set()
    for script_schema in [schema, *iter_script_settings()]:
        hook_names |= {name for name, field in script_schema.model_fields.items() if "Callable" in str(field)}

    helper_names = set()
    for name, value in variables.items():
        if not callable(value) or name in hook_names:
            continue
        resembles_hook = difflib.get_close_matches(name, hook_names - set(variables), cutoff=0.75)
        is_referenced = source.count(name) > 1
        if is_referenced or not resembles_hook:
            helper_names.add(name)
    return helper_names


def select_settings(
    schema: type[Config], values: dict[str, Any], origin: str, directories: list[Path]
) -> dict[str, Any]:
    """Validate `values`, and return those that `schema` accepts. Each of the rest must suit another script."""
    settings = {}
    for name, value in values.items():
        if name in schema.names():
            settings[name] = validate_value(schema, name, value, origin)
        else:
            check_other_script_accepts(schema, str(name), value, origin, directories)
    return settings


def check_other_script_accepts(
    schema: type[Config], name: str, value: Any, origin: str, directories: list[Path]
) -> None:
    validation_error = None
    for other_schema in iter_script_settings(directories):
        if name in other_schema.names():
            try:
                validate_value(other_schema, name, value, origin)
                return
            except UserError as error:
                validation_error = error

    # A script that is being edited cannot validate its settings, and must not stop the other scripts.
    for script in find_scripts(directories):
        if load_script_settings(script) is None and name in scan_declared_names(script):
            return

    if validation_error:
        raise validation_error
    known_names = schema.names()
    for other_schema in iter_script_settings():
        known_names += [*other_schema.names(), other_schema.section]
    raise UserError(describe_unknown_name(name, origin, known_names, " Start a helper variable's name with _."))


# Other scripts


def find_scripts(directories: Sequence[Path] = ()) -> list[Path]:
    """The files that may declare `Settings`: those in the root, then train_*.py in examples/ and in `directories`."""
    scripts = sorted(ROOT.glob("*.py"))
    for directory in (ROOT / "examples", *directories):
        scripts += sorted(directory.glob("train_*.py"))
    return scripts


def iter_script_settings(directories: Sequence[Path] = ()) -> Iterator[type[Config]]:
    """The `Settings` class of each script that can be loaded."""
    for script in find_scripts(directories):
        schema = load_script_settings(script)
        if schema is not None:
            yield schema


def find_section_schema(section: str, directories: Sequence[Path]) -> type[Config] | None:
    for schema in iter_script_settings(directories):
        if schema.section == section:
            return schema
    return None


@cache
def load_script_settings(script: Path) -> type[Config] | None:
    """A script's `Settings`, or None if it has none or fails to load. A file with no main guard is never executed."""
    with suppress(Exception, SystemExit):
        source = script.read_text(encoding="utf-8")
        if "\nclass Settings(" in source and "\nif __name__" in source:
            schema = runpy.run_path(str(script))["Settings"]
            if issubclass(schema, Config):
                return schema
    return None


def scan_declared_names(script: Path) -> set[str]:
    """The section and settings of a script that fails to load, as far as its file name and its text show them."""
    names = set()
    if script.stem.startswith("train_"):
        names.add(script.stem.removeprefix("train_"))
    with suppress(OSError):
        source = script.read_text(encoding="utf-8", errors="replace")
        _, _, class_source = source.partition("\nclass Settings")
        names.update(re.findall(r"^ +(\w+):.*= setting\(", class_source, re.MULTILINE))
        names.update(re.findall(r"""^ +section\b.*= ["'](\w+)""", class_source, re.MULTILINE))
    return names
