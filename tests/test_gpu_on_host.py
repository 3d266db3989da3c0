"""The GPU tests without a GPU: on the CUDA module built for the host, and a simulated device."""

import ast
import os
import subprocess
import sys
import sysconfig
from xml.etree import ElementTree

import pybind11
import pytest
from support import ROOT

from build_tools.ninja_build import NinjaBuild

CSRC, TESTS = ROOT / "src" / "fleetps" / "csrc", ROOT / "tests"
FILES = [*sorted(TESTS.glob("test_gpu_*.py")), TESTS / "test_half.py", TESTS / "test_doctor.py"]
FILES.remove(TESTS / "test_gpu_on_host.py")
# These need no GPU, and so run in the main suite. Every other test in `FILES` must pass here.
WITHOUT_A_GPU = {
    "test_a_device_that_cannot_be_used_is_refused_at_the_start",
    "test_a_closure_sees_the_model_in_its_own_dtype",
    "test_having_no_gpu_is_no_failure",
    "test_a_missing_module_fails_only_beside_a_gpu",
}
# Every Python process that the tests start runs this first, and so finds the host's build.
FINDER = """
import importlib.util, os, sys

class Finder:
    def find_spec(name, *_):
        if name == "fleetps._cuda":
            path = os.path.join(os.path.dirname(__file__), "_cuda.so")
            return importlib.util.spec_from_file_location(name, path)

sys.meta_path.insert(0, Finder)
"""


def build(folder):
    sources = [*sorted(CSRC.glob("cuda/*.c*")), CSRC / "cpu" / "directory.cpp"]
    unit = NinjaBuild(folder).join("all.cpp", sources)
    (folder / "sitecustomize.py").write_text(FINDER)
    includes = [TESTS / "native", CSRC, pybind11.get_include(), sysconfig.get_path("include")]
    flags = ["-std=c++20", "-Wno-deprecated", "-DFLEETPS_HOST_IN_TURN", "-fvisibility=hidden"]
    command = ["g++", "-shared", "-fPIC", "-pthread", *flags, *(f"-I{path}" for path in includes)]
    subprocess.run([*command, unit, "-ldl", "-o", "_cuda.so"], cwd=folder, check=True)


def defined_in(path):
    functions = (n for n in ast.parse(path.read_text()).body if isinstance(n, ast.FunctionDef))
    return {function.name for function in functions if function.name.startswith("test_")}


@pytest.mark.timeout(400)
def test_the_gpu_tests_pass_on_a_simulated_device(tmp_path, subtests):
    """They run in one process, since it is slow to start. Each is then reported by itself."""
    build(tmp_path)
    path = [str(tmp_path), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    results = tmp_path / "results.xml"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "simulated_gpu", "-p", "no:cacheprovider",
         "-m", "gpu", f"--basetemp={tmp_path / 'tests'}", f"--junit-xml={results}", *FILES],
        cwd=TESTS, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)}, capture_output=True,
        text=True, timeout=300,
    )  # fmt: skip
    assert results.exists(), done.stdout[-2000:] + done.stderr[-8000:]
    cases = list(ElementTree.parse(results).iter("testcase"))
    for case in cases:
        with subtests.test(f"{case.get('classname')}::{case.get('name')}"):
            faults = [part.text for part in case if part.tag in ("failure", "error", "skipped")]
            assert not faults, faults[0]
    ran = {case.get("name").partition("[")[0] for case in cases}
    assert ran == set().union(*map(defined_in, FILES)) - WITHOUT_A_GPU
    assert done.returncode == 0, done.stdout[-8000:]
