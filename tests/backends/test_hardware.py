import os

import pytest
import torch

from foredraft import Engine
from foredraft.backends import hardware
from foredraft.backends.hardware import memory_limit, usable_cores


@pytest.fixture
def machine(tmp_path):
    """Four cores with two threads each."""

    def write(**files):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
            for n in range(8)
        }
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def test_physical_cores_within_the_affinity(machine):
    assert usable_cores(set(range(8)), machine()) == 4
    assert usable_cores({0, 1, 4}, machine()) == 2


@pytest.mark.parametrize(("quota", "cores"), [("max", 4), (250_000, 2), (50_000, 1)])
def test_a_quota_on_a_parent_group(machine, quota, cores):
    files = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": f"{quota} 100000"}
    assert usable_cores(set(range(8)), machine(**files)) == cores


def test_version_1_groups(machine):
    root = machine(
        **{
            "proc/self/cgroup": "4:cpu,cpuacct:/job\n3:memory:/job",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300_000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000,
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 12345,
        }
    )
    assert (usable_cores(set(range(8)), root), memory_limit(root)) == (3, 12345)


@pytest.mark.parametrize(("levels", "threads"), [("hw.perflevel0.physicalcpu) echo 8;;", 8), ("", 10)])
def test_a_mac_uses_its_performance_cores(tmp_path, monkeypatch, levels, threads):
    sysctl = tmp_path / "sysctl"
    sysctl.write_text(f"#!/bin/sh\ncase $2 in {levels} *) exit 1;; esac\n")
    sysctl.chmod(0o755)
    monkeypatch.setattr(hardware, "_SYSCTL", sysctl)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 20 if logical else 10)
    assert hardware.default_threads() == threads


def test_apple_silicon_keeps_the_native_back_end(tiny, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("mps"))
    exists = os.path.exists
    monkeypatch.setattr("os.path.exists", lambda path: not str(path).startswith("/dev/") and exists(path))
    assert Engine.load(tiny, threads=1).setup.backend == "native"
