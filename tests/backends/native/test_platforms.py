"""What the build does for platforms that the tests do not run on."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT


def configure(build, *options):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = [cmake, "-S", ROOT, "-B", build, "-DFOREDRAFT_CHECKS=ON", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_windows_is_refused_plainly(tmp_path):
    done = configure(tmp_path, "-DCMAKE_SYSTEM_NAME=Windows")
    assert done.returncode and "does not run on Windows" in done.stderr and "WSL" in done.stderr


def test_a_universal_build_compiles_each_instruction_set_for_its_own_half(tmp_path):
    done = configure(tmp_path, "-DCMAKE_OSX_ARCHITECTURES=arm64;x86_64", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    assert done.returncode == 0, done.stderr
    units = {
        Path(unit["file"]).stem: unit for unit in json.loads((tmp_path / "compile_commands.json").read_text())
    }
    assert {path.stem for path in (ROOT / "csrc/isa").glob("*.cpp")} <= units.keys()
    assert "-Xarch_x86_64 -mavx2 -Xarch_x86_64 -mfma" in units["avx2"]["command"]
    assert "-Xarch_arm64 -march=armv8.2-a+dotprod" in units["neon"]["command"]
    for name in ("avx2", "neon"):
        read = subprocess.check_output(["c++", "-std=c++20", "-MM", units[name]["file"]], text=True)
        assert (f"csrc/isa/{name}.cpp" in read) == ((name == "avx2") == (platform.machine() == "x86_64"))
