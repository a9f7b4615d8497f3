"""Builds tests/kernels/check_kernels.cpp for instruction sets that this CPU may lack, and runs it."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.backends.native import _kernels

ROOT = Path(__file__).parent.parent


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def checked_isas(build, *options, emulator=()):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for command in (
        [cmake, "-S", ROOT, "-B", build, "-DFOREDRAFT_CHECKS=ON", "-DCMAKE_BUILD_TYPE=Release", *options],
        [cmake, "--build", build, "--parallel", str(os.cpu_count())],
        [*emulator, build / "check_kernels"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def test_x86_kernels_with_avx512_emulated(tmp_path):
    if "avx2" not in _kernels.supported_isas():
        pytest.skip("the emulation runs on AVX2")
    need(Path("/usr/include/simde").exists(), "Debian's libsimde-dev")
    assert checked_isas(tmp_path, "-DFOREDRAFT_EMULATE_AVX512=ON") == ["avx512", "avx512", "avx2", "portable"]


def test_neon_kernels_under_qemu(tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("on Arm the other tests run these kernels directly")
    need(shutil.which("aarch64-linux-gnu-g++"), "Debian's g++-aarch64-linux-gnu")
    need(shutil.which("qemu-aarch64"), "Debian's qemu-user")
    cross = ("SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "CXX_COMPILER=aarch64-linux-gnu-g++")
    qemu = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu")
    options = [f"-DCMAKE_{option}" for option in cross]
    assert checked_isas(tmp_path, *options, emulator=(*qemu, "neoverse-n1")) == ["neon", "portable"]
    assert checked_isas(tmp_path, *options, emulator=(*qemu, "cortex-a53")) == ["portable"]


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_kernels_under_sanitizers(tmp_path, sanitizers):
    flags = f"-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    assert set(checked_isas(tmp_path, flags)) == set(_kernels.supported_isas())
