"""Imports the modules in its arguments once, and forks a process for each Python command line.

Importing torch takes longer than most tests' jobs, and importing fleetps is most of a server's
start. Each child runs and exits as `python ARGUMENTS` would. Requests are lines of JSON on standard
input: a child to start, answered with its pid, or a pid, answered with its exit status or null.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import types
from pathlib import Path


def serve():
    """Returns only in a child."""
    with open(0, closefd=False) as requests:
        for request in map(json.loads, requests):
            if isinstance(request, int):
                has_ended, status = os.waitpid(request, os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if has_ended else None
            elif (answer := os.fork()) == 0:
                return request
            os.write(1, f"{json.dumps(answer)}\n".encode())
    os._exit(0)


def become(arguments, environment, folder, log):
    with open(os.devnull) as nothing, open(log, "a") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if torch := sys.modules.get("torch"):
        torch.seed()  # Or every child would start from the same weights.

    first, *rest = arguments
    if first == "-m":
        sys.argv, sys.path[0] = rest, folder
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")  # Its globals live until exit.
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], vars(main))
    else:
        path = Path(first).absolute()
        sys.argv, sys.path[0], main.__file__ = arguments, str(path.parent), str(path)
        exec(compile(path.read_text(), path, "exec"), vars(main))


for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
become(**serve())
