"""Everything around a training loop: the output directory, resuming, checkpoints, logging and the final export."""

from configurator import Args
from errors import Result
from run.lifecycle import Run

__all__ = ["Args", "Result", "Run"]
