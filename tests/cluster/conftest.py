import socket

import pytest


@pytest.fixture(autouse=True)
def own_network(monkeypatch):
    """The engines listen widely and look for peers, so they get a network of their own."""
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "run these tests with `make test-cluster`"
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
