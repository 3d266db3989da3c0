"""Two machines on this one: each has its own network, host name and mounts. A cable joins them."""

import shutil
import subprocess

import pytest

NAMES = "node0", "node1"
ADDRESSES = "10.200.0.1", "10.200.0.2"


class Machines:
    def __init__(self, processes):
        self._processes, self._holders = processes, []
        if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
            pytest.skip(f"{missing[0]} is not installed")
        for _ in NAMES:
            self._holders.append(_hold_namespaces())
        peer = "peer", "name", "cable", "netns", self._holders[1].pid
        self.do(0, "ip", "link", "add", "cable", "type", "veth", *peer)
        hosts = processes.folder / "hosts"
        lines = ["127.0.0.1 localhost", *map(" ".join, zip(ADDRESSES, NAMES, strict=True))]
        hosts.write_text("\n".join(lines) + "\n")
        for node, (name, address) in enumerate(zip(NAMES, ADDRESSES, strict=True)):
            self.do(node, "hostname", name)
            self.do(node, "mount", "--bind", hosts, "/etc/hosts")
            self.do(node, "ip", "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                self.do(node, "ip", "link", "set", device, "up")

    def prefix(self, node):
        """The words that make a command run on that machine, in the test's folder."""
        enter = "nsenter", f"--target={self._holders[node].pid}", "--net", "--uts", "--mount"
        return *enter, "env", f"--chdir={self._processes.folder}"

    def enter(self, node):
        """The test's next processes start on that machine."""
        self._processes.prefix = self.prefix(node)

    def do(self, node, *command):
        """Runs a short command there, and returns its output."""
        command = [*self.prefix(node), *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def close(self):
        for holder in self._holders:
            holder.communicate(timeout=60)


def _hold_namespaces():
    """The namespaces last until this process's input is closed and their last process has ended."""
    command, pipe = ["unshare", "--net", "--uts", "--mount", "cat"], subprocess.PIPE
    holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, bufsize=1)
    try:
        holder.stdin.write("ready\n")
        is_ready = holder.stdout.readline() == "ready\n"
    except BrokenPipeError:
        is_ready = False
    if not is_ready:
        pytest.skip(f"this machine allows no namespaces: {holder.communicate(timeout=60)[1]}")
    return holder
