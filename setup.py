"""Builds the native module, and the CUDA one where nvcc is found. The rest is in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from build_tools import cuda
from build_tools.ninja_build import NinjaBuild

CSRC = Path("src/fleetps/csrc")
# pip's own build folder is new each time. In this one, the objects outlast an install.
OBJECTS = Path("build", sysconfig.get_config_var("SOABI"))
# The two math flags let sqrt and selects vectorise. Unlike -ffast-math they keep NaN and infinity,
# which the finite checks depend on.
CXX_FLAGS = [
    "-std=c++17", f"-I{CSRC}", "-fvisibility=hidden", "-O3", "-g0", "-fno-math-errno",
    "-fno-trapping-math", "-fopenmp-simd", "-Wall", "-Wextra",
]  # fmt: skip
NVCC_FLAGS = ["-std=c++17", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden"]


class Build(build_ext):
    def run(self) -> None:
        # A CUDA module from an earlier build might not match this build's native module.
        Path(self.get_ext_fullpath("fleetps._cuda")).unlink(missing_ok=True)
        super().run()

    def build_extensions(self) -> None:
        build = NinjaBuild(OBJECTS)
        modules = self.add_modules(build)
        if not build.run(*modules.values()):
            if not NVCC or cuda.is_required() or not build.run(modules["fleetps._native"]):
                raise SystemExit("error: fleetps did not compile. The compiler's reason is above.")
            self.warn(
                f"{NVCC} failed, as shown above, so fleetps is built without its CUDA module. "
                "Set FLEETPS_CUDA=1 to make that an error."
            )
            del modules["fleetps._cuda"]
        for name in ("fleetps._native", "fleetps._cuda"):
            target = Path(self.get_ext_fullpath(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if name in modules:
                shutil.copy2(modules[name], target)

    def add_modules(self, build: NinjaBuild) -> dict[str, Path]:
        """Adds each module's steps, and returns where it will be linked."""
        cxx = [*self.compiler.compiler_so_cxx, *CXX_FLAGS]
        python = [f"-I{folder}" for folder in (pybind11.get_include(), *self.include_dirs)]
        # pybind11 is slow to compile, so the bindings are one unit, which starts first.
        bindings = build.join("binding/all.cpp", sorted(CSRC.glob("binding/*.cpp")))
        binding = build.compile([*cxx, *python], bindings)
        cuda_objects = compile_cuda(build, python) if NVCC else []
        folders = "cpu", "dataplane", "disk"
        sources = sorted(path for folder in folders for path in CSRC.glob(f"{folder}/*.cpp"))
        cpu = {path.name: build.compile(cxx, path) for path in sources}
        linker = [*self.compiler.compiler_cxx, "-shared", *shlex.split(os.getenv("LDFLAGS", ""))]
        objects = [*cpu.values(), binding]
        modules = {
            "fleetps._native": build.link(linker, objects, ["-ldl", "-pthread"], "_native.so")
        }
        if NVCC:
            linker = [NVCC, "-shared", "--cudart=static", "-Xlinker=--exclude-libs=ALL", *GPU_FLAGS]
            objects = [cpu["directory.cpp"], *cuda_objects]
            modules["fleetps._cuda"] = build.link(linker, objects, [], "_cuda.so")
        return modules


def compile_cuda(build: NinjaBuild, python: list[str]) -> list[Path]:
    nvcc, module = [NVCC, *NVCC_FLAGS, *GPU_FLAGS], CSRC / "cuda" / "module.cpp"
    binding = build.compile([*nvcc, *python, "-DNDEBUG", "-O1"], module)
    sources = sorted(set(CSRC.glob("cuda/*.c*")) - {module})
    # The linker keeps the first copy of an inline function, so the less optimised one comes last.
    return [*(build.compile([*nvcc, "-O3"], source) for source in sources), binding]


try:
    NVCC = cuda.find_nvcc()
    GPU_FLAGS = cuda.architecture_flags(NVCC) if NVCC else []
except cuda.SettingError as error:
    raise SystemExit(f"error: {error}") from None

extensions = [Extension("fleetps._native", [])]
if NVCC:
    extensions.append(Extension("fleetps._cuda", [], optional=True))
setup(ext_modules=extensions, cmdclass={"build_ext": Build})
