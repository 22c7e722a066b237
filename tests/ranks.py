"""Runs training scripts on several ranks, with library warnings as errors.

The argument of both entry points is a list of (module name, arguments). `run_forked_ranks` forks the ranks from a
server that has already imported torch, which takes longer than a tiny run. The file is also a script for torchrun.
"""

import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import torch.distributed

ROOT = Path(__file__).parents[1]
PLOT_FUNCTION = "run.lifecycle.plot_runs"  # tests replace it, because drawing takes longer than a tiny run
PRELOADED_MODULES = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "pytest"]
TIMEOUT_SECONDS = 300


def run_scripts(jobs):
    sys.path.insert(0, str(ROOT))
    warnings.simplefilter("error", UserWarning)
    with patch(PLOT_FUNCTION, return_value=None):
        for module_name, args in jobs:
            importlib.import_module(module_name).main(args)


def run_forked_rank(jobs, environment, log_path):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    run_scripts(jobs)


def start_rendezvous_store():
    """The key-value store that torchrun's agent would host, on a free loopback port."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return torch.distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())


def wait_for_ranks(processes):
    """Whether all exited with status 0. Like torchrun, kill the others as soon as one fails."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while time.monotonic() < deadline:
            exit_codes = [process.exitcode for process in processes]
            if any(exit_codes) or None not in exit_codes:
                return not any(exit_codes)
            sentinels = [process.sentinel for process in processes if process.is_alive()]
            multiprocessing.connection.wait(sentinels, timeout=0.1)
        raise TimeoutError(f"the ranks did not exit within {TIMEOUT_SECONDS} s")
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_forked_ranks(world_size, jobs, log_path):
    """Whether every rank succeeded. Their output is appended to `log_path`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    store = start_rendezvous_store()
    processes = []
    for rank in range(world_size):
        torchrun_variables = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "MASTER_ADDR": store.host,
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
        }
        process = context.Process(target=run_forked_rank, args=(jobs, os.environ | torchrun_variables, log_path))
        process.start()
        processes.append(process)
    return wait_for_ranks(processes)


if __name__ == "__main__":
    run_scripts(json.loads(sys.argv[1]))
