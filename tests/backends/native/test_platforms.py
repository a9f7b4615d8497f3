"""What the build does for platforms that the tests do not run on."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, need

from foredraft.errors import has_modules

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cross-compiles from Linux")

TARGETS = ["aarch64-macos", "x86_64-macos", "x86_64-windows"]
# The first bytes of an object file name its format and its CPU.
MAGIC = {"aarch64-macos": "cffaedfe0c000001", "x86_64-macos": "cffaedfe07000001", "x86_64-windows": "6486"}


def cmake(*arguments):
    program = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def configure(build, *options):
    """The compiler's commands, by the name of their source."""
    cmake("-S", ROOT, "-B", build, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options)
    units = json.loads((build / "compile_commands.json").read_text("utf-8"))
    return {Path(unit["file"]).stem: unit for unit in units}


def cross(target):
    need(has_modules("ziglang", "nanobind"), "the ziglang and nanobind packages")
    nanobind = subprocess.check_output([sys.executable, "-m", "nanobind", "--cmake_dir"], text=True).strip()
    return (
        f"-DFOREDRAFT_TARGET={target}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind}",
    )


# Intel Macs take longest, and the other two targets compile every source that they use.
@pytest.mark.parametrize(
    "target", [pytest.param(x, marks=[pytest.mark.slow] * (x == "x86_64-macos")) for x in TARGETS]
)
@pytest.mark.thorough
def test_all_the_sources_compile(tmp_path, target):
    options, header = [], ""
    if windows := target.endswith("windows"):
        (library := tmp_path / "python{}{}.lib".format(*sys.version_info)).touch()  # nothing is linked
        options, header = (
            [f"-DPython_LIBRARY={library}"],
            f" -include {ROOT}/tests/kernels/windows_pyconfig.h",
        )
    units = configure(tmp_path, *cross(target), *options)
    others = {"linux", "macos" if windows else "windows"}
    for source in (ROOT / "csrc").rglob("*.cpp"):
        if source.stem in others or source.stem.startswith("avx" if "aarch64" in target else "neon"):
            continue
        words = (command := units[source.stem]["command"]).split()
        output = tmp_path / words[words.index("-o") + 1]
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            command + header * source.stem.startswith("bind"), shell=True, cwd=tmp_path, check=True
        )
        assert output.read_bytes().hex().startswith(MAGIC[target])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_it_links(tmp_path, target):
    """A program may leave no symbol for the loader. scripts/test-wine links the extension for Windows."""
    for checks in ("ON", "OFF") if target.endswith("macos") else ("ON",):
        configure(tmp_path, *cross(target), f"-DFOREDRAFT_CHECKS={checks}")
        cmake("--build", tmp_path, "--parallel", str(os.cpu_count()))


@pytest.mark.thorough
def test_a_universal_build_compiles_each_instruction_set_for_its_own_half(tmp_path):
    units = configure(tmp_path, "-DFOREDRAFT_CHECKS=ON", "-DCMAKE_OSX_ARCHITECTURES=arm64;x86_64")
    assert {path.stem for path in (ROOT / "csrc/isa").glob("*.cpp")} <= units.keys()
    assert "-Xarch_x86_64 -mavx2 -Xarch_x86_64 -mfma" in units["avx2"]["command"]
    assert "-Xarch_arm64 -march=armv8.2-a+dotprod" in units["neon"]["command"]
    for name in ("avx2", "neon"):
        read = subprocess.check_output(["c++", "-std=c++20", "-MM", units[name]["file"]], text=True)
        assert (f"csrc/isa/{name}.cpp" in read) == ((name == "avx2") == (platform.machine() == "x86_64"))
