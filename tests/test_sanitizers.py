"""The native code, and the CUDA kernels' source on host threads, under the sanitizers."""

import re
import subprocess

import pytest
from support import ROOT

from build_tools.ninja_build import NinjaBuild

CSRC, NATIVE = ROOT / "src" / "fleetps" / "csrc", ROOT / "tests" / "native"
CUDA_SUITES = ["cuda_sampler", "cuda_worker", "cuda_tables"]
# The address build and its run take two minutes of one core, and a busy machine shares that core.
LIMIT_S = 900


@pytest.mark.timeout(LIMIT_S)
@pytest.mark.parametrize(
    ("sanitizers", "suites"),
    [
        ("address,undefined,float-cast-overflow", ["stress", "disk", *CUDA_SUITES]),
        ("thread", ["stress", "disk"]),  # A CUDA block's hundreds of threads would take minutes.
    ],
    ids=["address", "thread"],
)
def test_the_native_tests_pass_under(sanitizers, suites, tmp_path):
    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=LIMIT_S
        )
        assert done.returncode == 0, done.stderr[-8000:]
        return done.stdout

    compiler = ["g++", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-pthread"]
    flags = ["-std=c++20", "-Wno-deprecated", "-g1", "-fopenmp-simd", f"-I{NATIVE}", f"-I{CSRC}"]
    flags += ["-DWITHOUT_CUDA"] * (CUDA_SUITES[0] not in suites)
    sources = sorted([*CSRC.glob("cpu/*.cpp"), *CSRC.glob("disk/*.cpp")])
    sources += [NATIVE / f"{name}.cpp" for name in ("main", *suites)]
    # The sources compile faster as one unit, in which their private names must differ.
    unit = NinjaBuild(tmp_path).join("all.cpp", sources)
    # With -rdynamic, the kernels find the stress test's stand-in for OpenMP.
    run(*compiler, *flags, unit, "-rdynamic", "-ldl", "-o", "native")
    assert re.findall(r"(\w+): [1-9]\d+ cases", run("./native", *suites)) == suites
