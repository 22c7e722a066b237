"""The GPU check's bookkeeping, and its memory part on a CPU."""

import json
import sys

from bench import capped_memory
from bench.gpu_check import Part, list_parts, run_parts


def test_check_survives_parts_that_fail_or_hang(tmp_path):
    def make_part(name, code, timeout_seconds=60, min_gpu_gib=0):
        return Part(name, [sys.executable, "-c", code], timeout_seconds, min_gpu_gib)

    trace = {"traceEvents": [{"cat": "kernel", "name": name, "dur": 1000} for name in ("gemm", "gemm", "softmax")]}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    profile = f"import os; os.chdir('{tmp_path}'); os.renames('trace.json', 'last/trace_1.json')"
    parts = [
        make_part("fails", "raise ValueError('the cause')"),
        make_part("hangs", "import time; time.sleep(60)", timeout_seconds=0.1),
        make_part("large", "pass", min_gpu_gib=40),
        make_part("last", f"{profile}; assert 'hangs: timed out' in open('report.md').read()"),
    ]
    assert not run_parts(parts, tmp_path, "A GPU", gpu_gib=24)
    report = (tmp_path / "report.md").read_text()
    for expected in ("fails: failed", "the cause", "large: skipped", "last: passed", "| 66.7% | 2 | `gemm` |"):
        assert expected in report
    assert sum(part.timeout_seconds for part in list_parts(tmp_path)) < 9 * 60


def test_memory_check_fills_a_micro_batch_with_key_copies(tiny):
    plan = capped_memory.run_steps(tiny, max_row_tokens=600)
    longest, *sharing = capped_memory.make_worst_case_rows(plan, 350)
    assert len(longest.answers[0].ids) == plan.max_tokens
    assert sum(len(row.answers[0].ids) for row in sharing) == 16 * plan.token_budget
