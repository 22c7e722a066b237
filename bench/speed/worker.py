"""Runs one job in its own process, which imports only that side's libraries.

python -m bench.speed.worker JOB_DIRECTORY
"""

import importlib
import sys
from pathlib import Path

from bench.speed.workload import Job
from ops import distributed


def main() -> None:
    job = Job.load(Path(sys.argv[1]))
    if job.side == "nanoalign" or not job.workload.baseline.default_malloc:
        distributed.init_distributed()
    importlib.import_module(f"bench.speed.{job.side}_side").run_job(job)


if __name__ == "__main__":
    main()
