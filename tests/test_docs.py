"""The documented commands run, in order and in one directory, with a tiny model instead of the Hub's."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, make_model, make_pairs, write_jsonl
from ranks import PLOT_FUNCTION

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_DIRECTORIES = ("config", "examples", "formats", "inference", "ops", "pretrained", "run", "sample")
# A command that contains one of these needs the network, several nodes, an installed package or the benchmark data.
SKIPPED_COMMAND_PARTS = ("pip ", "pytest", "--nnodes", "[", "-m nanoalign", "-m bench.")
COMMANDS_WITHOUT_CONFIG = ("plot.py", "export.py", "show_rollouts.py")
TORCHRUN = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1"

# Appended to each command. The plot.py command still draws.
SMALL_CONFIG = """from unittest.mock import patch as _patch

_patch("{plot_function}", return_value=None).start()
model = "{model}"
teacher = "{teacher}"
cache_dir = "cache"
max_steps = 1
batch_size = 2
max_new_tokens = 4
save_every = 1
show_samples = 1


def reward(prompts, completions, rows):
    return [sum(map(ord, text)) for text in completions]
"""


def read_documented_commands():
    """Each python or torchrun command in a bash block, once, without its comment."""
    commands = []
    for page in PAGES:
        for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
            for text in re.split(r"\n|&&", block.replace("\\\n", "")):
                command = text.partition(" #")[0].strip()
                if command.startswith(("python ", "torchrun ")) and command not in commands:
                    commands.append(command)
    return commands


def write_documented_data_files(directory):
    pairs = make_pairs(4)
    labelled_rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": 1} for row in pairs]
    write_jsonl(directory / "pairs.jsonl", pairs)
    write_jsonl(directory / "chats.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in pairs])
    write_jsonl(directory / "gsm8k.jsonl", [{"question": "one and two", "answer": "#### 3"}])
    write_jsonl(directory / "margins.jsonl", [row | {"margin": 1} for row in pairs])
    write_jsonl(directory / "labelled.jsonl", labelled_rows)
    (directory / "my.csv").write_text("prompt,completion\nwhy,so\nblue,sky\n")
    (directory / "prompts.txt").write_text("why is it so\n")


def shrink_command(command, model):
    """The arguments to `python` that run a documented command for one step on the tiny model."""
    command = command.partition(" > ")[0]
    command = re.sub(r"HuggingFaceTB/\S+", str(model), command)
    command = re.sub(r"--max_steps=\d+", "", command)
    command = command.replace("--resume", "--resume --max_steps=2")
    command = command.replace("step_000200", "step_000001")
    command = re.sub("^torchrun", TORCHRUN, command)
    args = shlex.split(command)[1:]
    if args[0] not in COMMANDS_WITHOUT_CONFIG:
        args.append("small.py")
    return args


def get_heading_anchors(page):
    """The fragments that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_documented_commands_run_without_warnings(tmp_path):
    model = make_model(tmp_path / "tiny")
    teacher = make_model(tmp_path / "teacher", seed=1)
    (tmp_path / "small.py").write_text(SMALL_CONFIG.format(plot_function=PLOT_FUNCTION, model=model, teacher=teacher))
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in SOURCE_DIRECTORIES)]:
        (tmp_path / path.name).symlink_to(path)
    write_documented_data_files(tmp_path)

    commands = []
    for command in read_documented_commands():
        if not any(part in command for part in SKIPPED_COMMAND_PARTS):
            commands.append(shrink_command(command, model))
    assert len(commands) > 15
    result = subprocess.run(
        [sys.executable, ROOT / "tests/forked.py", json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert "warn" not in result.stderr.lower(), result.stderr
    assert result.stderr.count("finished: ") == len(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        if anchor:
            assert anchor in get_heading_anchors(target), link


def test_documented_benchmark_modules_exist():
    modules = re.findall(r"-m (bench\.[\w.]+)", "\n".join(read_documented_commands()))
    assert modules
    for module in modules:
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
