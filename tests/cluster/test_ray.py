"""The MMoE example under Ray Train's `TorchTrainer`, on a cluster of two nodes."""

import re
import secrets
import shutil
import sys
import tempfile

import pytest
from machines import ADDRESSES
from support import ROOT, wait_until

HEAD = f"{ADDRESSES[0]}:6379"


@pytest.fixture
def ray(machines, processes):
    """Gives the variables of a driver. Each node has one processor, and so one worker."""
    variables = {"RAY_USAGE_STATS_ENABLED": 0, "GLOO_SOCKET_IFNAME": "cable"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    folder = tempfile.mkdtemp(prefix="ray")  # The path of a socket must be short.
    common = "--block", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"
    head = "--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={folder}"
    for node, flags in enumerate([head, [f"--address={HEAD}"]]):
        machines.enter(node)
        address = f"--node-ip-address={ADDRESSES[node]}"
        started = processes.run("ray", "start", *common, address, *flags, **variables)
        wait_until(lambda s=started: "--block" in s.output or s.poll() is not None, "Ray starts")
        assert started.poll() is None, started.output
    machines.enter(0)
    yield variables | {"RAY_ADDRESS": HEAD}
    processes.close()
    shutil.rmtree(folder)


def test_a_failed_worker_is_restarted_and_training_goes_on(ray, processes):
    script = ROOT / "examples/mmoe/on_ray.py", "--storage=run", "--epochs=4"
    driver = processes.run(sys.executable, *script, **ray)
    manifest = processes.folder / "run/checkpoint/manifest.json"
    wait_until(lambda: manifest.exists() or driver.poll() is not None, "the first epoch ends")
    assert driver.poll() is None, driver.output
    servers = processes.own_servers()
    assert sorted(server.cmdline()[-2] for server in servers) == list(ADDRESSES)
    servers[0].parent().kill()

    output = driver.finish()
    assert re.search(r"going on after epoch [123]", output), output
    assert float(re.search(r"test auc (\S+)", output)[1]) > 0.7
    wait_until(lambda: not processes.own_servers(), "the servers end")
