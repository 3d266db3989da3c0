"""Builds the native module. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "fleetps._native",
            sorted(glob("src/fleetps/csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("src/fleetps/csrc/**/*.h", recursive=True)),
            include_dirs=["src/fleetps/csrc"],
            cxx_std=17,
            # The two math flags let sqrt and selects vectorise. Unlike -ffast-math they keep
            # NaN and infinity, which the finite checks depend on.
            extra_compile_args=["-O3", "-fno-math-errno", "-fno-trapping-math", "-Wall", "-Wextra"],
        )
    ]
)
