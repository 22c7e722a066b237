"""Run a script from any directory: a bundled one by its name, or your own by its path.

    python -m nanoalign train_sft config/llama.py
    torchrun --nproc_per_node 2 -m nanoalign ~/ideas/train_mine.py config/llama.py

The names: train_sft, train_dpo, train_online_dpo, train_grpo, train_reward, eval, generate, data, export, plot,
show_rollouts.
"""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # the modules import each other by their top-level names

from launch import UserError, find_script  # noqa: E402

try:
    script = find_script(sys.argv.pop(1))
except (IndexError, UserError):
    sys.exit(__doc__)
runpy.run_path(str(script), run_name="__main__")
