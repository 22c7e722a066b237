"""Hash the data that a hook can reach: its defaults, closure, globals and attributes, at any depth.

source_files.py hashes the code. Objects are read through the pickle protocol, but nothing is pickled: a pickle holds
no closures, and its bytes depend on the order of sets.
"""

import copyreg
import hashlib
import inspect
import linecache
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from files import SOURCE_ROOT, compute_hash
from run.source_files import get_function_path, is_library_path

UNKNOWN_HASH = "unknown"  # never equal to a stored hash, not even to itself
# Locks, pools, connections and loggers cannot be pickled or differ in each process, and hold none of a run's inputs.
RESOURCE_PACKAGES = {
    *("_abc", "_contextvars", "_io", "_queue", "_thread", "_weakrefset"),
    *("asyncio", "concurrent", "logging", "multiprocessing", "socket", "ssl", "threading", "weakref"),
}
# Reached through `from random import choice`. Their state is no input either, since a run seeds them at each step.
GLOBAL_GENERATORS = [random.seed.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]

Visited = dict[int, tuple[int, Any]]  # id -> (visit index, object). Holding the object keeps its id from being reused.


def hash_object(value: Any) -> str:
    try:
        return compute_hash(serialize_object(value, {}))[:8]
    except Exception:  # __reduce_ex__ raises any type of error for an object that it cannot describe
        return UNKNOWN_HASH


def serialize_object(value: Any, visited: Visited) -> Any:
    """Return a JSON value that differs whenever the data in `value` does."""
    if isinstance(value, str | bytes | int | float | Path | None):
        return repr(value)
    if id(value) in visited:
        return visited[id(value)][0]
    visited[id(value)] = (len(visited), value)
    if isinstance(value, set | frozenset):
        return sorted(str(serialize_object(item, dict(visited))) for item in value)
    return [serialize_object(component, visited) for component in get_components(value)]


def get_components(value: Any) -> list[Any]:
    """Return the objects that make up `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value.keys(), *value.values()]
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.shape, value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if inspect.ismodule(value) or inspect.isgetsetdescriptor(value):
        return [value.__name__]
    if inspect.isclass(value):
        return get_class_components(value)
    if inspect.isfunction(value):
        return get_function_components(value)
    if inspect.iscode(value):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    is_resource = type(value).__module__.partition(".")[0] in RESOURCE_PACKAGES
    if is_resource or any(value is generator for generator in GLOBAL_GENERATORS):
        return [type(value).__name__]
    return get_pickle_components(value)


def get_pickle_components(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # pickled by name, as a builtin or a function under functools.cache is
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(component) if isinstance(component, Iterator) else component for component in reduced]


def get_class_components(cls: type) -> list[Any]:
    components: list[Any] = [cls.__qualname__]
    if is_user_module(cls.__module__):
        components += cls.__bases__
        for name, attribute in vars(cls).items():
            is_method = inspect.isfunction(attribute) and not name.startswith("__annotate")
            if is_method or not name.startswith("__"):
                components.append(attribute)
    return components


def get_function_components(function: FunctionType) -> list[Any]:
    components: list[Any] = [function.__qualname__, function.__defaults__, function.__kwdefaults__]
    components += [cell.cell_contents for cell in function.__closure__ or ()]
    if is_library_path(get_function_path(function)) or not is_user_module(function.__globals__.get("__name__", "")):
        return components

    code = function.__code__
    has_source = Path(code.co_filename).is_file() or bool(linecache.getlines(code.co_filename))
    if code.co_name == "<lambda>" or not has_source:  # its name and its file's hash do not identify it
        components.append(code)
    names = sorted(collect_referenced_names(code))
    for value in get_named_values(function.__globals__, names):
        components.append(value)
        if inspect.ismodule(value) and is_user_module(value.__name__):  # a sweep may set helper.WEIGHT
            components += get_named_values(vars(value), names)
    return components


def collect_referenced_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if inspect.iscode(constant):
            names |= collect_referenced_names(constant)
    return names


def get_named_values(namespace: dict[str, Any], names: list[str]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace and not name.startswith("__")]


def is_user_module(name: str) -> bool:
    """False for libraries and for this project's own modules, whose globals are constants and caches."""
    if name == "__main__" or name not in sys.modules:  # a config file is executed, and not kept in sys.modules
        return True
    file_name = getattr(sys.modules[name], "__file__", None)
    if not file_name:
        return False
    path = Path(file_name).absolute()
    return not is_library_path(path) and not path.is_relative_to(SOURCE_ROOT)
