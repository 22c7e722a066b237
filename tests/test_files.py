"""Atomic writes and content hashes."""

import os
import stat

import pytest
import torch
from safetensors.torch import save_file

from files import atomic_write, hash_source


def test_hash_source_rejects_a_pattern_that_matches_no_file():
    assert hash_source("files.py", "run/*.py") != hash_source("files.py")
    with pytest.raises(FileNotFoundError, match="moved.py"):
        hash_source("files.py", "moved.py")


@pytest.mark.parametrize("umask, expected_mode", [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_atomic_write_applies_the_umask_to_safetensors_files(tmp_path, umask, expected_mode):
    original_umask = os.umask(umask)
    try:
        with atomic_write(tmp_path / "final") as directory:
            directory.mkdir()
            save_file({"weight": torch.zeros(2)}, directory / "model.safetensors")
    finally:
        os.umask(original_umask)
    assert stat.S_IMODE((tmp_path / "final/model.safetensors").stat().st_mode) == expected_mode


def test_atomic_write_replaces_a_directory_only_on_success(tmp_path):
    def write_directory(file_name, error=None):
        with atomic_write(tmp_path / "adapter") as directory:
            directory.mkdir()
            (directory / file_name).touch()
            if error:
                raise error

    write_directory("first")
    with pytest.raises(OSError):
        write_directory("second", OSError())
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["adapter", "first"]
    write_directory("third")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["adapter", "third"]
