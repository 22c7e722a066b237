"""Users' copies of release 0.3.0's scripts and examples give the same fp32 metrics on the current library.

tests/stored/make_released_scripts.py wrote the archive, by running them on that release.
"""

import json
import runpy
import tarfile

import pytest
from helpers import ROOT, is_reproducible_metric, read_metrics

ARCHIVE = ROOT / "tests/stored/released_scripts.tar.xz"
# These runs have no judge, and the metrics of a feature that is off are no longer logged.
UNLOGGED_METRIC_SUFFIX = "judge/skipped"


def read_cases():
    with tarfile.open(ARCHIVE) as archive:
        return json.load(archive.extractfile("cases.json"))


CASES = read_cases()


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.mark.parametrize("name", CASES)
def test_released_script_gives_the_released_metrics(name, release_directory, monkeypatch):
    case = CASES[name]
    monkeypatch.chdir(release_directory)
    runpy.run_path(str(release_directory / case["script"]))["main"](case["args"])
    actual_lines = read_metrics(release_directory / "out" / name)
    for actual, expected in zip(actual_lines, case["metrics"], strict=True):
        names = [key for key in expected if is_reproducible_metric(key) and not key.endswith(UNLOGGED_METRIC_SUFFIX)]
        actual_values = {key: actual.get(key) for key in names}
        expected_values = {key: expected[key] for key in names}
        assert actual_values == pytest.approx(expected_values, rel=1e-3, abs=1e-4)


def test_archive_exercises_every_released_script(release_directory):
    stored_scripts = {str(path.relative_to(release_directory)) for path in release_directory.glob("scripts/**/*.py")}
    used_files = set()
    for case in CASES.values():
        used_files.update([case["script"], *case["args"]])
    assert stored_scripts <= used_files
