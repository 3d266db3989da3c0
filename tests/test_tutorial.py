"""Follows docs/tutorial.md from top to bottom, saving its files and running its commands."""

import contextlib
import http.client
import json
import re
import shlex
from urllib.parse import urlsplit

from manual import PAGES
from support import free_port, wait_until

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", PAGES["docs/tutorial.md"], re.M | re.S)


def start(processes, line):
    """torchrun's workers are started directly, which spares each an import of torch."""
    program, *arguments = shlex.split(line)
    if program == "torchrun":
        assert arguments[:3] == ["--standalone", "--nproc-per-node", "2"]
        return processes.workers(2, processes.serve(1), *arguments[3:])
    return [processes.python(*(() if program == "python" else ("-m", program)), *arguments)]


def get(url, port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as web:
        with contextlib.suppress(ConnectionRefusedError):
            web.request("GET", urlsplit(url).path)
            return json.load(web.getresponse())
        return None


def test_the_tutorial_does_what_it_says(processes):
    folder, port, outputs = processes.folder, free_port(), []
    *steps, (_, live), (_, curl) = BLOCKS
    for kind, text in steps:
        if kind == "py":  # The last script's pauses are shortened.
            (folder / text.split()[1]).write_text(text.replace("sleep(1)", "sleep(0.05)"))
        elif kind == "text":
            assert outputs[-1] == text
        else:
            for line in text.splitlines():
                started = start(processes, line)
                outputs.append("".join(each.finish("--crash" not in line) for each in started))
    plain, job, _, listing, _ = outputs
    losses = re.findall(r"loss (\d\.\d+)", plain + job)
    assert len(losses) == 3 and all(float(loss) < 0.05 for loss in losses), plain + job
    assert "global step 120" in listing

    train, serve = live.replace("8000", str(port)).splitlines()
    (trainer,), url = start(processes, train), curl.split()[1]
    wait_until(lambda: (folder / "exported/manifest.json").exists() or trainer.poll(), "an export")
    (service,) = start(processes, serve)
    wait_until(lambda: get(url, port) or service.poll() is not None, "the service answers")
    trainer.finish()
    wait_until(lambda: get(url, port)["version"] == 100, "the last version is served")
    assert get(url, port)["chance"] > 0.9 > 0.1 > get(url[:-1] + "4", port)["chance"]
