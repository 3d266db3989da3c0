"""How servers and workers find a cluster, and who is kept out of it."""

import base64
import subprocess

import pytest
import torch
from clusters import Cluster, Etcd, needs_etcd
from support import exact, free_port, wait_until

import fleetps
from fleetps import ConfigurationError, fleet
from fleetps.protocol.cluster_map import ClusterMap, Owners, ServerEntry
from fleetps.transport.etcd import ClusterUrl
from fleetps.transport.register import Register
from fleetps.transport.secret import Secret

# A map of format 1, for the name "test" and the secret "s".
SAMPLE = (
    b"fleetps map 1 e4d05c5bc483ecfd2e4448e0e79fdcb0d6681ff9a73db7bfc128e8a32936f0ac\n"
    b'{"id":5,"version":3,"replicas":2,"kernels":"avx2","mechanism":"PLAIN","servers":{"a":{"index"'
    b':0,"endpoint":"h:1","machine":"m"},"b":{"index":1,"endpoint":"h:2","machine":"m","is_leaving"'
    b':true}},"shards":[{"primary":"a","since":{"a":1,"b":2},"backups":["b"],"epoch":1}],'
    b'"has_lost_a_shard":false,"store":null}'
)


def round_trip():
    table = fleetps.SparseEmbedding("rows", 1)
    table.assign(torch.arange(9), rows := torch.randn(9, 1))
    return table(torch.arange(9)).equal(rows)


def test_a_stored_map_opens_only_with_its_secret_and_name():
    servers = {"a": ServerEntry(0, "h:1", "m"), "b": ServerEntry(1, "h:2", "m", is_leaving=True)}
    shards = (Owners("a", {"a": 1, "b": 2}, ("b",), 1),)
    expected = ClusterMap(5, 3, 2, "avx2", "PLAIN", servers, shards)
    assert Register("there", "test", Secret("s")).decode(SAMPLE) == expected
    for name, secret, value in [
        ("other", "s", SAMPLE),
        ("test", "other", SAMPLE),
        ("test", "s", SAMPLE.replace(b"h:2", b"x:2")),
    ]:
        with pytest.raises(ConfigurationError, match="not signed with this FLEETPS_SECRET"):
            Register("there", name, Secret(secret)).decode(value)
    with pytest.raises(ConfigurationError, match="no map that this release of fleetps reads"):
        Register("there", "test", Secret("s")).decode(SAMPLE.replace(b"map 1", b"map 2"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("127.0.0.1:2379", "Write etcd://HOST:PORT/NAME"),
        ("etcd://127.0.0.1:2379", "Write etcd://HOST:PORT/NAME"),
        ("etcd://127.0.0.1:2379/a/../b", "Write etcd://HOST:PORT/NAME"),
        ("etcd://127.0.0.1/name", "not an endpoint"),
        ("etcd://me:hidden@127.0.0.1:2379/name", "^it has credentials. Give them in ETCDCTL_USER"),
    ],
)
def test_a_bad_url_is_refused(text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        ClusterUrl.parse(text, "it")


def test_copies_are_refused_where_there_would_be_none(processes, monkeypatch):
    refusal = processes.python("-m", "fleetps", "serve", "--replicas=2").finish(succeeds=False)
    assert "Start the servers with --cluster" in refusal
    (endpoint,) = processes.serve()
    assert "in no cluster" in processes.python("-m", "fleetps", "drain", endpoint).finish(False)
    monkeypatch.setenv("FLEETPS_REPLICAS", "2")
    with pytest.raises(ConfigurationError, match="a fixed list of servers keeps one copy"):
        fleet.init(servers=[endpoint])


def test_a_register_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setenv("FLEETPS_CLUSTER", url := f"etcd://127.0.0.1:{free_port()}/test")
    with pytest.raises(fleetps.ServerUnavailableError, match=f"{url} does not answer"):
        fleet.init(strategy=exact(timeout_s=0.3))


@needs_etcd
def test_a_server_or_worker_with_other_settings_is_refused(processes, monkeypatch):
    cluster = Cluster(processes, 1, "--replicas=2", "--shards=2", FLEETPS_SECRET="s")
    cluster.connect(monkeypatch)
    assert round_trip()
    for flags, variables, cause in [
        ([], {"FLEETPS_SECRET": "other"}, "not signed with this FLEETPS_SECRET"),
        ([], {"FLEETPS_ENCRYPT": "1"}, "another FLEETPS_ENCRYPT"),
        (["--replicas=3"], {}, "has --replicas 2"),
        (["--shards=3"], {}, "has --shards 2"),
    ]:
        assert cause in cluster.start(*flags, **variables).finish(succeeds=False)
    fleet.stop_worker()
    monkeypatch.delenv("FLEETPS_CLUSTER")
    fleet.init(servers=list(cluster.servers))
    with pytest.raises(ConfigurationError, match="Set FLEETPS_CLUSTER"):
        round_trip()


@needs_etcd
def test_an_edited_map_moves_no_row_and_a_deleted_one_comes_back(processes, monkeypatch):
    cluster = Cluster(processes, 2, "--replicas=2", "--shards=2", FLEETPS_SECRET="s")
    cluster.connect(monkeypatch)
    assert round_trip()
    (first, server), _ = cluster.servers.items()
    key, known = base64.b64encode(b"/fleetps/test").decode(), cluster.register.read()
    edited = cluster.register.encode(known).replace(first.encode(), b"127.0.0.1:%d" % free_port())
    edited = edited.replace(b'"version":', b'"version":9')
    cluster.etcd.call("kv/put", key=key, value=base64.b64encode(edited).decode())
    wait_until(lambda: "a stranger wrote there" in server.output, "the server says so")
    assert round_trip()
    cluster.etcd.call("kv/deleterange", key=key)
    wait_until(cluster.register.read, "the servers put the map back")
    assert cluster.register.read() == known


@needs_etcd
def test_etcd_with_a_password(processes, monkeypatch):
    etcd = Etcd(processes)
    wait_until(lambda: "serving insecure" in etcd.members[0].output, "etcd serves")
    etcd.call("auth/user/add", name="root", password="a:b")
    etcd.call("auth/user/grant", user="root", role="root")
    etcd.call("auth/enable")
    cluster = Cluster(processes, 1, etcd=etcd, ETCDCTL_USER="root:a:b")
    for user in ("root:hidden", ""):
        refusal = cluster.start(ETCDCTL_USER=user).finish(succeeds=False)
        assert "Set ETCDCTL_USER" in refusal
        assert "hidden" not in refusal
    cluster.connect(monkeypatch)
    assert round_trip()


@needs_etcd
def test_etcd_with_tls_and_a_client_certificate(processes, monkeypatch):
    certificate, key = (str(processes.folder / name) for name in ("certificate.pem", "key.pem"))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), *names, "-out", certificate, "-keyout", key], check=True)
    flags = f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"
    etcd = Etcd(processes, 1, *flags, "--client-cert-auth", scheme="https")
    files = {"ETCDCTL_CACERT": certificate, "ETCDCTL_CERT": certificate, "ETCDCTL_KEY": key}
    cluster = Cluster(processes, 1, etcd=etcd, **files)
    monkeypatch.setenv("FLEETPS_CLUSTER", etcd.url.replace("etcd:", "etcds:"))
    with pytest.raises(fleetps.ServerUnavailableError, match="Check ETCDCTL_CACERT"):
        fleet.init(strategy=exact(timeout_s=0.3))
    cluster.connect(monkeypatch)
    assert round_trip()
