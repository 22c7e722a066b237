"""Runs a JSON list of `python` command lines, each in a fork, because importing torch takes longer than a tiny run."""

import importlib
import json
import os
import runpy
import sys
from io import StringIO
from pathlib import Path

import torch._dynamo  # noqa: F401

CHAT_INPUT = "why\nso\n\n"  # two turns of an interactive chat, and the empty line that ends it


def run_as_main(args):
    """Do what `python *args` does."""
    sys.path[0] = os.getcwd()
    sys.stdin = StringIO(CHAT_INPUT)
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def preload_library():
    """Import and fingerprint the library once, instead of in every fork."""
    sys.path[0] = os.getcwd()
    for module in ("torch.distributed.checkpoint", "rollout", "loss"):
        importlib.import_module(module)
    importlib.import_module("run.source_files").collect_source_files(Path("train_grpo.py"), [], [])


def main():
    preload_library()
    for args in json.loads(sys.argv[1]):
        child_pid = os.fork()
        if child_pid == 0:
            run_as_main(args)
            sys.exit()
        _, wait_status = os.waitpid(child_pid, 0)
        if wait_status:
            sys.exit(f"failed: {args}")
        print(f"finished: {args}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
