"""Find the source files that a run executes, other than installed libraries, and hash their code."""

import ast
import glob
import importlib.util
import inspect
import linecache
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from errors import UserError
from files import SOURCE_ROOT, compute_hash

DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These only display a run, so editing them does not make it another run.
DISPLAY_FILES = ("plot.py", "show_rollouts.py", "run/curves.py", "run/log.py", "run/report.py", "run/wandb_logger.py")

ImportNode = ast.Import | ast.ImportFrom
SourceKind = Literal["module", "config", "caller"]  # a caller is the sweep or notebook cell that calls `launch`


class SourceFile(NamedTuple):
    text: str
    code_hash: str  # ignores comments, docstrings and layout; "" if no code counts


class ModuleName(NamedTuple):
    parts: tuple[str, ...]  # of its dotted name
    root: Path | None  # the directory that a relative import starts from


def collect_source_files(
    script: Path, config_paths: list[Path], hooks: Iterable[Callable[..., Any]]
) -> dict[Path, SourceFile]:
    """Return the script, the configs, the hooks' files, and every project or user file that they import."""
    queue: list[tuple[Path, SourceKind]] = [(script, "module")]
    queue += [(path, "config") for path in config_paths]
    for function in map(unwrap_hook, hooks):
        if inspect.isfunction(function) and not is_library_path(get_function_path(function)):
            kind: SourceKind = "caller" if function.__module__ == "__main__" else "module"
            queue.append((Path(function.__code__.co_filename), kind))

    source_files: dict[Path, SourceFile] = {}
    visited_modules: set[ModuleName] = set()
    display_paths = {(SOURCE_ROOT / name).resolve() for name in DISPLAY_FILES}
    while queue:
        given_path, kind = queue.pop(0)
        path = given_path.resolve()
        if path in source_files or path in display_paths:
            continue
        content = read_source(given_path)
        imports, code_hash = parse_source(content, kind)
        source_files[path] = SourceFile(importlib.util.decode_source(content), code_hash)
        for node in imports:
            for module in iter_imported_modules(node, path):
                if module not in visited_modules:
                    visited_modules.add(module)
                    queue += [(module_path, "module") for module_path in find_module_files(module)]
    check_imports_are_current(source_files, script)
    return source_files


def unwrap_hook(hook: Any) -> Any:
    """Return the function whose source defines what `hook` does."""
    if isinstance(hook, partial):
        hook = hook.func
    hook = inspect.unwrap(hook)
    if inspect.isroutine(hook):
        return getattr(hook, "__func__", hook)
    return type(hook).__call__


def get_function_path(function: Any) -> Path:
    return Path(function.__code__.co_filename).absolute()


def read_source(path: Path) -> bytes:
    if path.is_file():
        return path.read_bytes()
    return "".join(linecache.getlines(str(path))).encode()  # a notebook cell


@cache
def is_library_path(path: Path) -> bool:
    """Whether `path` is in the standard library or was installed by pip, which with --target may be anywhere."""
    if path in (SOURCE_ROOT, path.parent):
        return False
    if path.name in ("site-packages", "dist-packages") or path == Path(sysconfig.get_path("stdlib")):
        return True
    return is_library_path(path.parent) or any(path.parent.glob(f"{glob.escape(path.stem)}-*.dist-info"))


@cache
def parse_source(content: bytes, kind: SourceKind) -> tuple[list[ImportNode], str]:
    """Return a file's import statements and the hash of its code."""
    tree = ast.parse(content)
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, (ast.Module, *DEFINITION_NODES)) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    if kind == "config":
        remove_literal_settings(tree)
    elif kind == "caller":  # only definitions count, so that a sweep's loop may grow
        tree.body = [node for node in nodes if isinstance(node, (*DEFINITION_NODES, ast.Lambda))]  # type: ignore[misc]
    imports = [node for node in nodes if isinstance(node, ImportNode)]
    if not tree.body:
        return imports, ""
    return imports, compute_hash(ast.unparse(tree))


def remove_literal_settings(config: ast.Module) -> None:
    """Remove the literals that a config assigns and never reads. They are compared as settings, or not at all."""
    loaded_names = {node.id for node in iter_names(config) if isinstance(node.ctx, ast.Load)}
    for statement in list(config.body):
        if not isinstance(statement, ast.Assign):
            continue
        target_names = {node.id for target in statement.targets for node in iter_names(target)}
        if target_names & loaded_names:
            continue
        if is_literal(statement.value):
            config.body.remove(statement)
        elif isinstance(statement.value, ast.Dict):  # a script's section
            section = statement.value
            items = zip(section.keys, section.values, strict=True)
            code_items = [(key, value) for key, value in items if not (is_literal(key) and is_literal(value))]
            section.keys = [key for key, _ in code_items]
            section.values = [value for _, value in code_items]


def iter_names(tree: ast.AST) -> Iterator[ast.Name]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name))


def is_literal(node: Any) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True


def iter_imported_modules(node: ImportNode, importer: Path) -> Iterator[ModuleName]:
    """Yield each name that an import statement in the file `importer` may load as a module, parent packages first."""
    package_parts = []
    root = None
    if isinstance(node, ast.ImportFrom) and node.module:
        package_parts = node.module.split(".")
    if isinstance(node, ast.ImportFrom) and node.level:
        root = importer.parents[node.level - 1]
    for alias in node.names:
        parts = (*package_parts, *alias.name.split("."))
        for depth in range(1, len(parts) + 1):
            yield ModuleName(parts[:depth], root)


def find_module_files(module: ModuleName) -> list[Path]:
    """Return the project or user files that importing `module` executes, apart from those of its parent packages."""
    roots = [module.root] if module.root else find_module_roots(module.parts[0])
    stems = [os.path.join(root, *module.parts) for root in roots]
    candidates = [stem + suffix for stem in stems for suffix in (".py", "/__init__.py")]
    return [Path(candidate) for candidate in candidates if os.path.isfile(candidate)]


def find_module_roots(name: str) -> list[Path]:
    """Return the directories from which the top-level module `name` is imported, unless it is a library."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        paths = [Path(location).absolute() for location in spec.submodule_search_locations]
    elif spec and spec.has_location:
        paths = [Path(str(spec.origin)).absolute()]
    else:
        return []
    return [path.parent for path in paths if not is_library_path(path)]


def check_imports_are_current(source_files: dict[Path, SourceFile], script: Path) -> None:
    """In a notebook or a sweep, an edit does not reach an imported module, so the record would name the wrong code."""
    script = script.resolve()  # executed anew by each launch
    path_by_origin = {str(path): path for path in source_files if path != script}
    for module in list(sys.modules.values()):
        if not inspect.ismodule(module):
            continue
        spec = vars(module).get("__spec__")
        origin = getattr(spec, "origin", None) or ""
        path = path_by_origin.get(os.path.normpath(origin))
        if path is None:
            continue
        code_hash = source_files[path].code_hash
        # importlib.reload makes a new spec, which resets this attribute.
        if vars(spec).setdefault("first_run_code_hash", code_hash) != code_hash:
            raise UserError(f"{path} has changed since this process imported it. Restart, or reload that module.")


def get_git_commit(directory: Path) -> str:
    """Return the commit of the repository that holds `directory`, or "" if there is none."""
    if "site-packages" in directory.parts:
        return ""
    command = ["git", "-C", str(directory), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:  # git is not installed
        return ""
