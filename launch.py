"""Run a script from Python, such as from a notebook or a sweep.

from nanoalign.launch import launch          # in a clone that is not installed: from launch import launch
output_directory, metrics = launch("train_dpo", "config/llama.py", data=rows, beta=0.05, out_dir="out/mine")
"""

import random
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
if str(ROOT) not in sys.path[:1]:
    sys.path.insert(0, str(ROOT))  # the modules import each other by their top-level names

from errors import Result, RunAlreadyFinished, UserError  # noqa: E402


def launch(script: str | Path, *configs: str | Path, **settings: Any) -> Result:
    """Return the run's output directory and last metrics, at once if it has already finished.

    Invalid input raises UserError, and a signal raises KeyboardInterrupt once the run has saved.
    """
    check_module_names()
    try:
        with preserve_random_state():
            main = runpy.run_path(str(find_script(script)))["main"]
            return main([*map(str, configs), settings])
    except RunAlreadyFinished as finished:
        return finished.result
    except SystemExit as stop:  # the sweep around this run must stop too
        raise KeyboardInterrupt(f"the run stopped with status {stop.code}") from None


def find_script(name: str | Path) -> Path:
    """Return a bundled script by its name, or any script by its path, and make its directory importable."""
    if str(name).endswith(".py") and Path(name).is_file():
        path = Path(name).absolute()
    else:
        path = ROOT / f"{str(name).removesuffix('.py')}.py"
    if not path.is_file():
        raise UserError(f"there is no script {name}.")
    if str(path.parent) not in sys.path:
        sys.path.insert(1, str(path.parent))
    return path


def check_module_names() -> None:
    """Refuse to run if the caller has imported another module under one of this project's top-level names."""
    module_names = [path.stem for path in ROOT.glob("[!_]*.py")]
    module_names += [path.parent.name for path in ROOT.glob("*/__init__.py")]
    for name in module_names:
        file_name = getattr(sys.modules.get(name), "__file__", None)
        if file_name and not Path(file_name).resolve().is_relative_to(ROOT.resolve()):
            raise UserError(f"{file_name} is imported as `{name}`, which is a name that nanoalign needs. Rename it.")


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """A run seeds the global generators. Without this, a random search would draw the same values after each run."""
    import numpy as np
    import torch

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        with torch.random.fork_rng(devices=range(gpu_count)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
