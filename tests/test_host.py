"""Checks of the host: its GPU driver, compiler, network and threads."""

import os
import socket

import pytest
import torch

from errors import UserError
from ops import distributed, hardware, host


def test_gpu_that_torch_cannot_use_is_an_error(tmp_path, monkeypatch):
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-80GB, 535.104.05'\n")
    nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(UserError, match=r"A100.* driver 535\.104\.05.* 580 .*Upgrade.*CUDA_VISIBLE_DEVICES="):
        distributed.init_distributed()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    distributed.init_distributed()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    nvidia_smi.write_text("#!/bin/sh\necho 'No devices were found'\nexit 6\n")
    distributed.init_distributed()


def test_ranks_share_a_gpu_over_gloo(monkeypatch, capsys):
    devices = []
    backends = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    monkeypatch.setattr(distributed.dist, "init_process_group", lambda backend, **_: backends.append(backend))
    monkeypatch.setattr(distributed.atexit, "register", lambda _: None)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    for local_rank in ("0", "1"):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        distributed.init_distributed()
    assert devices == [0, 0]
    assert backends == ["cuda:gloo,cpu:gloo"] * 2
    assert capsys.readouterr().err.count("--nproc_per_node 1 is faster") == 1


def test_triton_requires_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    monkeypatch.setattr(hardware.sysconfig, "get_path", lambda _: tmp_path)
    assert not hardware.can_build_triton_kernels()
    (tmp_path / "Python.h").touch()
    assert hardware.can_build_triton_kernels()


def test_hostname_on_loopback_is_an_error_on_several_nodes(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "192.0.2.1" if name == "head" else "127.0.1.1")
    monkeypatch.setenv("MASTER_ADDR", "head")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with pytest.raises(UserError, match="GLOO_SOCKET_IFNAME"):
        host.check_hostname_is_routable()


def test_thread_pool_workers_run_torch_single_threaded():
    torch.set_num_threads(3)
    try:
        with host.open_thread_pool() as pool:
            assert set(pool.map(lambda _: torch.get_num_threads(), range(9))) == {1}
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
