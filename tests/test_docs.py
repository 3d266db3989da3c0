"""The docs' snippets run, their commands are accepted, and what they name exists."""

import argparse
import contextlib
import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from manual import PAGES, anchors, blocks, commands, links, prose, spans
from support import ROOT, free_port
from torch.distributed.run import get_args_parser

from fleetps import cli
from fleetps.transport.endpoint import parse_endpoints

SNIPPETS, SCRIPTS = blocks("python"), blocks("sh", "bash")
MANUAL = "\n".join(PAGES.values())
PROGRAMS = "fleetps", "python", "torchrun"


def containers():
    documents = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    pods = [each["spec"]["template"]["spec"] for each in documents if "template" in each["spec"]]
    return [container for pod in pods for container in pod["containers"]]


def command_lines():
    """Each use of one of `PROGRAMS`, from the program's name on."""
    inline = [span for page in PAGES for span in spans(page) if re.search(r" examples/\S+py", span)]
    lines = [words for script in [*SCRIPTS.values(), *inline] for words in commands(script)]
    lines += [container["command"] for container in containers()]
    lines = [list(itertools.dropwhile(re.compile(r"\w+=|srun$").match, words)) for words in lines]
    return {" ".join(words): words for words in lines if words and words[0] in PROGRAMS}


COMMAND_LINES = command_lines()


@pytest.fixture
def shell(processes):
    """Runs a line of the docs, in a folder where the quick start is `train.py`."""
    (processes.folder / "train.py").write_text(SNIPPETS["README.md-0"])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return lambda line, **more: processes.run("bash", "-ec", line, PATH=path, **more)


def lines_of(name, pattern):
    return [line for line in SCRIPTS[name].splitlines() if re.search(pattern, line)]


def assert_learned(output, workers):
    reports = re.findall(r"worker (\d): loss (\S+), (\d+) rows", output)
    assert sorted(worker for worker, _, _ in reports) == list("0123"[:workers]), output
    assert all(float(loss) < 0.05 and rows == "1000" for _, loss, rows in reports), output


def test_the_quick_start_learns_under_both_of_its_commands(shell):
    alone, in_four = lines_of("README.md-1", r"^[^#]* train\.py")
    assert_learned(shell(alone).finish(), workers=1)
    assert_learned(shell(in_four).finish(), workers=4)


def test_the_kubernetes_recipe_runs_on_one_machine(processes, shell):
    """With loopback for its hosts, a temporary folder for its volume, and one of its workers."""
    server, worker = containers()
    command = "exec " + " ".join(server["command"]).replace("/data", "data")
    ports, secret = [free_port(), free_port()], {"FLEETPS_SECRET": "from a file\n"}
    servers = [shell(command.replace("0.0.0.0:6174", f"127.0.0.1:{p}"), **secret) for p in ports]
    given = {each["name"]: each["value"] for each in worker["env"]}
    assert len(parse_endpoints(given["FLEETPS_ENDPOINTS"], "the recipe")) == len(servers)
    given |= secret | {"FLEETPS_ENDPOINTS": ",".join(each.endpoint for each in servers)}
    assert_learned(shell(worker["command"][-1], JOB_COMPLETION_INDEX=0, **given).finish(), 1)
    for each in servers:
        each.send_signal(signal.SIGTERM)
        each.finish()
    assert len(list(processes.folder.glob("data/server-?-of-2/*/manifest.json"))) == 2


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_without_a_warning(name, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A long save logs its progress.
    exec(SNIPPETS[name], {})
    assert [each.getMessage() for each in caplog.records if each.name != "torch.__trace"] == []


def test_the_trace_that_is_shown_is_the_one_that_is_printed(processes):
    (processes.folder / "train.py").write_text(SNIPPETS["docs/nonfinite.md-0"])
    printed = processes.python("train.py").finish().replace(f"{processes.folder}/", "")
    assert printed.startswith(blocks("text")["docs/nonfinite.md-0"].removesuffix("...\n"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_shell_block_is_valid_bash(name):
    done = subprocess.run(["bash", "-n"], input=SCRIPTS[name], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


class Parsed(Exception):
    pass


def parse_as(script, arguments, monkeypatch):
    """Runs an example until it has read its command line, and has it read any settings."""

    def stopping(parse):
        def parse_and_stop(parser):
            parser.allow_abbrev = False
            raise Parsed(parse(parser))

        return parse_and_stop

    with monkeypatch.context() as patch, contextlib.ExitStack() as imported:
        for name in (path.stem for path in script.parent.glob("*.py")):  # Examples share names.
            patch.delitem(sys.modules, name, raising=False)
            imported.callback(sys.modules.pop, name, None)
        for name in ("parse_args", "parse_intermixed_args"):
            kind = argparse.ArgumentParser
            patch.setattr(kind, name, stopping(getattr(kind, name)))
        patch.syspath_prepend(script.parent)
        patch.setattr(sys, "argv", [str(script), *arguments])
        names = runpy.run_path(str(script))
        with pytest.raises(Parsed) as parsed:
            names["main"]()
        if pairs := getattr(parsed.value.args[0], "pairs", None):
            names["parse_pairs"](pairs, *(names[n] for n in names if n.endswith("Settings")))


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_is_accepted(line, monkeypatch):
    """Each parser exits or raises on what it does not take. Nothing is started."""
    program, *arguments = COMMAND_LINES[line]
    if program == "fleetps":
        if (parsed := cli._parser().parse_args(arguments)).command == "serve":
            cli._options(parsed)
        return
    if program == "torchrun":
        parsed = get_args_parser().parse_args(arguments)
        arguments = [parsed.training_script, *parsed.training_script_args]
    script, *arguments = arguments
    if script.startswith("examples/"):
        parse_as(ROOT / script, arguments, monkeypatch)
    else:
        assert script in ("train.py", "-c", "-m") or (ROOT / script).is_file()


def help_of(capsys, *command):
    with pytest.raises(SystemExit) as exited:
        cli._parser().parse_args([*command, "--help"])
    assert exited.value.code == 0, f"there is no `fleetps {command[0]}`"
    return capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def test_the_commands_and_flags_in_the_text_are_those_of_fleetps(capsys):
    mentions = [s.split() for page in PAGES for s in spans(page) if s.startswith("fleetps ")]
    for _, command, *rest in mentions:
        assert flags_in(" ".join(rest)) <= flags_in(help_of(capsys, command))
    for command in re.search(r"\{(.*?)\}", help_of(capsys))[1].split(","):
        assert f"fleetps {command}" in MANUAL
        assert flags_in(help_of(capsys, command)) <= flags_in(MANUAL)


def test_the_variables_in_the_docs_are_those_that_fleetps_reads():
    source = "".join(path.read_text() for path in ROOT.glob("src/fleetps/**/*.py"))
    read = set(re.findall(r'"((?:FLEETPS|PADDLE)_[A-Z_]+)"', source))
    launching = set(re.findall(r"(?:FLEETPS|PADDLE)_[A-Z_]+", PAGES["docs/launching.md"]))
    assert launching == read
    build = "".join(path.read_text() for path in ROOT.glob("build_tools/*.py"))
    read_by_the_build = set(re.findall(r'environ.get\("(\w+)"', build))
    assert {"FLEETPS_CUDA"} <= read_by_the_build <= set(spans("docs/install.md"))
    others = {*read_by_the_build, "FLEETPS_PORTABLE"}  # That one is a macro.
    assert set(re.findall(r"FLEETPS_[A-Z_]+", MANUAL)) <= read | others


def test_the_oldest_versions_that_pip_accepts_are_the_tested_ones():
    project = (ROOT / "pyproject.toml").read_text()
    dependencies = re.search(r"^dependencies = \[(.*?)\]", project, re.M | re.S)[1]
    bounds = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', dependencies))
    assert len(bounds) == dependencies.count('"') // 2
    lines = commands((ROOT / ".ci" / "matrix").read_text())
    (oldest,) = [words[2:] for words in lines if words[:2] == ["check", "oldest"]]
    assert f'requires-python = ">={oldest[0]}"' in project
    pins = dict(pin.split("==") for pin in oldest[1:])
    assert pins.keys() == bounds.keys()
    assert all(f"{pins[name]}.".startswith(f"{bounds[name]}.") for name in bounds), pins


def test_the_make_targets_and_extras_in_the_docs_are_the_projects():
    code = "\n".join([*SCRIPTS.values(), *(span for page in PAGES for span in spans(page))])
    targets = set(re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)[1].split())
    assert set(re.findall(r"^make ([a-z][\w-]*)", code, re.M)) | {"clean"} == targets
    extras = set(re.findall(r"pip install .*\.\[(\w+)\]", code))
    project = (ROOT / "pyproject.toml").read_text()
    assert {"examples"} <= extras <= set(re.findall(r"^(\w+) = \[", project, re.M))


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_resolve(page):
    for link in (link for link in links(page) if "://" not in link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent.joinpath(name).resolve() if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(str(target.relative_to(ROOT.resolve()))), link


def test_the_readme_lists_every_page():
    pages = {page for page in PAGES if "/" in page}
    assert pages <= {link.partition("#")[0] for link in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_these_tests(page):
    """A `py` block needs another package or an earlier job, so a test of its own runs it."""
    assert "```" not in prose(page)
    kinds = set(re.findall(r"^```(\w*)", PAGES[page], re.M)[::2])
    assert kinds <= {"python", "py", "sh", "bash", "yaml", "text"}
