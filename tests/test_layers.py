"""The rules of the layout that import-linter cannot check. pyproject.toml has the others."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "fleetps"

SOCKET_FILES = [
    f"transport/{name}.py" for name in ("zmq_server", "zmq_peers", "zmq_client", "context")
]
BINDINGS = ("csrc/binding/", "csrc/cuda/module.cpp")
WITHOUT_TORCH = "protocol", "formats", "transport", "storage", "coordinator", "server", "client"

parse = functools.cache(ast.parse)


@pytest.fixture(scope="module")
def sources():
    """The text of each file, by its path in the package."""
    paths = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi"), *PACKAGE.glob("csrc/**/*.*")]
    return {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(paths)}


def nodes_of(sources, kind):
    for path, text in sources.items():
        if path.endswith((".py", ".pyi")):
            yield from ((path, node) for node in ast.walk(parse(text)) if isinstance(node, kind))


def imported_names(sources):
    """Each import as a path and a dotted name, such as `fleetps.errors.FleetError`."""
    for path, node in nodes_of(sources, ast.Import | ast.ImportFrom):
        prefix = "" if isinstance(node, ast.Import) else f"{'.' * node.level}{node.module or ''}."
        yield from ((path, prefix + alias.name) for alias in node.names)


def imports_through_the_root(sources):
    """The root offers names from every layer, and import-linter does not follow them."""
    modules = {re.split(r"[/.]", path)[0] for path in sources}
    for path, name in imported_names(sources):
        first, second, *_ = *name.split("."), None
        if not first:
            yield f"{path} has a relative import. Write it in full."
        elif first == "fleetps" and second not in modules and not path.startswith("cli/"):
            yield f"{path} imports {name}. Import from the module that defines the name."


def torch_through_another_package(sources):
    """import-linter sees only the first part of another package's name."""
    for path, name in imported_names(sources):
        if path.startswith(WITHOUT_TORCH) and "torch" in name.split("."):
            yield f"{path} imports {name}, and a server must start without torch."


def stray_sockets(sources):
    for path, call in nodes_of(sources, ast.Call):
        called = ast.unparse(call.func)
        is_zmqs = re.search(r"(\.socket|\bSocket)$", called) and called != "socket.socket"
        if is_zmqs and path not in SOCKET_FILES:
            yield f"{path} calls {called}. Only {' and '.join(SOCKET_FILES)} make sockets."


def python_in_the_kernels(sources):
    include = r'#\s*include\s*[<"]((?:\.\./)*(?:binding|pybind11|numpy|torch|ATen|c10|Python)\b.*).'
    for path, text in sources.items():
        if path.startswith("csrc/") and not path.startswith(BINDINGS):
            for header in re.findall(include, text):
                yield f"{path} includes {header}. Only a binding may know of Python."


def private_names_of_others(sources):
    """A private name is fleetps's own if the package defines it somewhere."""
    defined = {node.name for _, node in nodes_of(sources, ast.FunctionDef | ast.ClassDef)}
    for _, node in nodes_of(sources, ast.Name | ast.Attribute):
        if isinstance(node.ctx, ast.Store):
            defined.add(ast.unparse(node).rpartition(".")[2])
    of_python = {"_replace", "_asdict", "_getframe", "_signal"}
    for_subclasses = {"_get_checked_instance", "_validate_sample"}  # Those of a `Distribution`.
    allowed = defined | of_python | for_subclasses | {"_native"}
    used = [(path, node.attr) for path, node in nodes_of(sources, ast.Attribute)]
    for path, name in imported_names(sources):
        used += [(path, part) for part in name.split(".")]
    for path, name in used:
        if re.match("_[a-zA-Z]", name) and name not in allowed and path != "util/torch_compat.py":
            yield f"{path} uses the private name {name}. Do that in util/torch_compat.py."


@pytest.mark.parametrize(
    "find",
    [
        imports_through_the_root,
        torch_through_another_package,
        stray_sockets,
        python_in_the_kernels,
        private_names_of_others,
    ],
)
def test_the_source_has_nothing_that_is_found_by(find, sources):
    assert list(find(sources)) == []


@pytest.mark.parametrize(
    ("find", "path", "added", "finding"),
    [
        (imports_through_the_root, "ops/new.py", "from fleetps import Bags", "fleetps.Bags."),
        (imports_through_the_root, "ops/new.py", "def f(): import fleetps", "imports fleetps."),
        (imports_through_the_root, "ops/new.py", "from . import ids", "relative import"),
        (torch_through_another_package, "server/new.py", "from safetensors import torch", ".torch"),
        (stray_sockets, "launch/new.py", "context.socket(zmq.PAIR)", "calls context.socket"),
        (private_names_of_others, "ops/new.py", "torch._C.anything()", "name _C."),
        (private_names_of_others, "ops/new.py", "from torch._utils import f", "name _utils."),
        (python_in_the_kernels, "csrc/cpu/new.h", "#include <Python.h>", "includes Python.h."),
        (python_in_the_kernels, "csrc/new.h", '#include "binding/arrays.h"', "binding/arrays.h"),
    ],
)
def test_a_breach_is_found(sources, find, path, added, finding):
    assert finding in "\n".join(find(sources | {path: added}))


@pytest.mark.parametrize(
    ("module", "loads_torch"),
    [("fleetps.cli", False), ("fleetps.server.__main__", False), ("fleetps.fleet", True)],
)
def test_a_server_starts_without_loading_torch(module, loads_torch):
    """The way to it leads through the root and the command line, which load torch on demand."""
    code = f"import sys; sys.modules['torch'] = None; import {module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "import of torch halted" in done.stderr) == (loads_torch, loads_torch)
