"""Secrets, and messages and manifests that are not what they should be."""

import contextlib
import json
import random
import shutil
from collections import Counter

import msgpack
import msgspec
import numpy as np
import psutil
import pytest
import torch
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from nodes import (
    KEY,
    ONE_SHARD,
    SPEC,
    TO_SERVER,
    TO_WORKER,
    Worker,
    create,
    declare,
    new_node,
    started,
    tick,
    work,
)
from proxy import Proxy
from support import JOBS, wait_until
from test_checkpoints import FORMAT_1

from fleetps import CheckpointError, ConfigurationError, SparseEmbedding, fleet
from fleetps.formats.checkpoint import CHECKPOINT
from fleetps.formats.folder import _checksum
from fleetps.protocol import messages as m
from fleetps.transport import codec
from fleetps.transport.secret import Secret

PREFIX = b"FPS" + bytes([codec.VERSION])
PLAIN, CURVE = (
    {"FLEETPS_SECRET": "open sesame"},
    {"FLEETPS_SECRET": "open sesame", "FLEETPS_ENCRYPT": "1"},
)


@contextlib.contextmanager
def joined(monkeypatch, endpoints, variables):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        fleet.init(servers=endpoints)
    try:
        yield SparseEmbedding("the table's name", 1)
    finally:
        with contextlib.suppress(ConfigurationError):
            fleet.stop_worker()


@pytest.mark.parametrize("servers", [{}, PLAIN, CURVE], ids=["none", "plain", "curve"])
def test_only_the_same_secret_gets_in_and_any_other_is_told_why(processes, monkeypatch, servers):
    """`timeout_s` is 180 s, so a refusal that took a time-out would fail the test."""
    (endpoint,) = processes.serve(1, **servers)
    others = [
        (each, "same secret and the same setting") for each in ({}, PLAIN, CURVE) if each != servers
    ]
    others += [(servers | {"FLEETPS_SECRET": "guess"}, "wrong secret")] * bool(servers)
    for variables, cause in others:
        with joined(monkeypatch, endpoint, variables) as table:  # noqa: SIM117
            with pytest.raises(ConfigurationError, match=f"{endpoint}.*{cause}"):
                table.assign(torch.tensor([1]), torch.ones(1, 1))
    with contextlib.closing(Proxy(endpoint)) as proxy:
        from_a_file = {name: f"{value}\r\n" for name, value in servers.items()}
        with joined(monkeypatch, proxy.endpoint, from_a_file) as table:
            assert table.num_rows() == 0
    assert (b"the table's name" in proxy.carried) == (servers != CURVE)
    assert b"sesame" not in proxy.carried + processes.started[0].output.encode()


def test_curve_admits_no_client_key_but_the_jobs(processes):
    (endpoint,) = processes.serve(1, **CURVE)
    public, private = zmq.curve_keypair()
    options = Secret("open sesame", True).worker_options()
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        for option, value in (
            options | {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: private}
        ).items():
            dealer.set(option, value)
        dealer.connect(f"tcp://{endpoint}")
        wait_until(lambda: "refused 127.0.0.1" in processes.started[0].output, "it is refused")


def test_a_torchrun_job_makes_a_secret_of_its_own(processes, monkeypatch):
    plot = "1=Path('at').write_text(fleet.server_endpoints()[0] + ' '); wait_for('tried')"
    launcher = processes.torchrun(1, JOBS / "traced.py", "async", 2, plot)
    path = processes.folder / "at"
    wait_until(lambda: path.exists() and path.read_text().endswith(" "), "the job trains")
    (server,) = processes.own_servers()
    secret = psutil.Process(server.pid).environ()["FLEETPS_SECRET"]
    with joined(monkeypatch, path.read_text(), {}) as table:  # noqa: SIM117
        with pytest.raises(ConfigurationError, match="has a FLEETPS_SECRET"):
            table.num_rows()
    assert len(secret) == 64
    assert secret not in " ".join(server.cmdline())
    (processes.folder / "tried").touch()
    assert secret not in launcher.finish()


def test_without_a_secret_a_server_stays_on_loopback_unless_told(processes):
    """No machine has this address, so even a server that may listen on it does not."""
    serve = "-m", "fleetps", "serve", "--bind", "192.0.2.1:0"
    assert "there is no secret" in processes.python(*serve).finish(False)
    assert "cannot listen" in processes.python(*serve, "--insecure").finish(False)
    assert "cannot listen" in processes.python(*serve, **PLAIN).finish(False)
    assert "FLEETPS_SECRET, which is not" in processes.python(*serve, FLEETPS_ENCRYPT=1).finish(
        False
    )


def enveloped(request, seq=1):
    return m.Envelope(0, b"a", 0, 0, seq, seq - 1, 0, request)


def test_a_bad_message_gets_an_error_and_the_server_lives_on(processes):
    (endpoint,) = processes.serve(1)
    (ask,), deep = codec.encode(m.AskStatus()), b"\x91" * 100_000
    join, many = m.Join(ONE_SHARD, 0, 1), [""] * (codec.MAX_ITEMS + 1)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = 30_000, 0
        dealer.connect(f"tcp://{endpoint}")

        def reply_to(frames):
            dealer.send_multipart(frames)
            while isinstance(message := TO_WORKER.decode(dealer.recv_multipart()), m.Ping):
                pass
            return message.reply

        for frames, cause in (
            ([b""], "not from fleetps"),
            ([b"hello", b"there"], "not from fleetps"),
            ([b"FPS\x07" + msgpack.packb({})], "wire version 7"),
            (codec.encode({}), "damaged"),
            (codec.encode(m.Ping()), "damaged"),
            (codec.encode(replace(enveloped([1]), seq=[[]])), "damaged"),
            (codec.encode(enveloped(replace(join, worker_num=2**40))), "damaged"),
            ([PREFIX + deep], "damaged"),
            ([PREFIX + msgpack.packb(["AskStatus", None, False, False, 0])[:-1] + deep], "nested"),
            ([PREFIX + b"\xdd\xff\xff\xff\xff"], "damaged"),
            (codec.encode(enveloped(m.Lookup(m.Pull(many)))), "exceeds max_array_len"),
            ([ask, bytes(codec.MAX_FRAME_BYTES + 1)], "The limits are"),
            ([ask, *[b""] * codec.MAX_FRAMES], "The limits are"),
            (codec.encode(enveloped(replace(join, server=1))), "refused a request"),
            (codec.encode(replace(enveloped(join), worker=-1)), "refused a request"),
        ):
            assert cause in reply_to(frames).message
        assert isinstance(reply_to(codec.encode(enveloped(join))), m.Welcome)
        unknown = enveloped(m.Describe("no such table"), seq=2)
        assert "refused a request" in reply_to(codec.encode(unknown)).message
        assert reply_to(codec.encode(enveloped(m.Leave(False), seq=3))) == m.Reply()
    fleet.init(servers=endpoint)
    assert SparseEmbedding("t", 1).num_rows() == 0


def plain(value):
    """The lists and maps that stand for it in a header."""
    return msgspec.msgpack.decode(codec.encode(value)[0][len(PREFIX) :])


# Each is a header up to its last field, which is a number, an array, or anything at all.
BEGINNINGS = {
    codec.encode(enveloped(m.ReadDense("t", 0)))[0][:-2]: m.Envelope,
    codec.encode(enveloped(m.WriteRows("t", 0, np.arange(1), 0)))[0][:-2]: m.Envelope,
    PREFIX + b"\x92" + msgpack.packb("AskStatus"): m.AskStatus,
}


@settings(max_examples=300)
@given(
    st.sampled_from(list(BEGINNINGS)),
    st.binary(max_size=60),
    st.lists(st.binary(max_size=24), max_size=3),
)
def test_any_bytes_decode_or_are_refused(beginning, rest, frames):
    with contextlib.suppress(codec.MalformedMessageError):
        assert type(TO_SERVER.decode([beginning + rest, *frames])) is BEGINNINGS[beginning]


ODD = [
    None,
    True,
    -1,
    0,
    2**31,
    2**63 - 1,
    1e300,
    -0.5,
    "",
    "t",
    "../x",
    [],
    [[]],
    [1, 2, 3],
    {},
    {"a": 1},
]
ARRAYS = [np.arange(3), np.float32([np.nan, 1]), np.zeros(0), np.ones(2, np.uint8)]
ODD_IN_A_MESSAGE = [*ODD, float("nan"), b"", b"\7\7", *plain(ARRAYS)]


def mutate(value, rng, odd):
    """A copy in which one part, at any depth, is replaced or missing."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        # A value of the right type is likelier to get past the decoder.
        alike = [each for each in odd if type(each) is type(value)]
        return rng.choice(alike if alike and rng.random() < 0.7 else odd)
    changed = dict(value) if isinstance(value, dict) else list(value)
    key = rng.choice(list(changed) if isinstance(changed, dict) else range(len(changed)))
    changed[key] = mutate(changed[key], rng, odd)
    if rng.random() < 0.1:
        del changed[key]
    return changed


def requests():
    ids, rows, flags = np.arange(2), np.ones(2, np.float32), b"\1\1"
    where, save_id = m.Folder("saved", "/"), "0" * 16
    pull = m.Pull([KEY], [m.RowPull(["t"], [len(ids)], ids, False)], [("t", 0)])
    push = m.Push(
        [("adam", {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "eps": 1e-8})],
        [m.DensePush(KEY, 0, flags, rows)],
        [m.RowPush(["t"], [len(ids)], 0, ids, rows)],
    )
    return [
        declare(),
        m.Ready(KEY),
        create("sync", "optimizer 1"),
        m.OpenTable("u", replace(SPEC, count_filter=2, max_rows=3)),
        m.TrackChanges("t"),
        m.Step(pull, push, m.Stamp(KEY, 1, 0, 1, lookahead=True)),
        m.Update(pull, push),
        m.Lookup(pull),
        m.Refresh(pull, KEY),
        m.WriteDense(KEY, 0, flags, rows),
        m.WriteRows("t", 1, ids, rows),
        m.ReadDense(KEY, 0),
        m.Scan("t", 0, 9),
        m.SetSteps(KEY, [1, 2]),
        m.Shrink(["t"], 3, 1, 1),
        m.Meet("sum", m.Pull(), "sum", ([2], rows)),
        m.Probe(0, b"a", 0, 0, 1, [1], 1, (1, m.Verdict(ids, ids, ids))),
        m.ClaimSave(where, save_id),
        m.Hold(False, [m.Mark((0, b"a"), 0, 0, True)]),
        m.Save(where, save_id),
        m.Commit([b"\x80"], {}, {}),
        m.Release(),
        m.ClaimLoad(m.Folder("whole", "/"), [], False),
        m.Check(m.Folder("whole", "/"), save_id, m.LoadPlan([(KEY, 0, KEY, 1, True)], [])),
        m.Hold(True, []),
        m.Load(),
        m.Release(True, {}),
    ]


def outcome_of(worker, message):
    """Delivers a message that may be malformed, and says who refused it, if anyone did."""
    try:
        message = TO_SERVER.decode(codec.encode(message))
    except codec.MalformedMessageError:
        return "decoder"
    answers = worker.deliver(message) | work(worker.node) | tick(worker.node, 0.0)
    is_refused = any(isinstance(getattr(each, "reply", 0), m.Failure) for each in answers.values())
    return "node" if is_refused else "nobody"


@pytest.mark.parametrize("seed", range(40))
def test_mutated_requests_neither_stop_a_node_nor_put_junk_in_it(seed, tmp_path, caplog):
    rng, refusers = random.Random(seed), Counter()
    node, worker = started("async", "a", folder=tmp_path / "root", max_memory_bytes=1 << 26)
    dispatcher, whole = node.shards[0], (m.Folder("whole", "/"), "0" * 16)
    worker.ask(m.ClaimSave(*whole))
    worker.ask(m.Hold(False, []))
    assert worker.ask(m.Commit([worker.ask(m.Save(*whole)).part], {}, {})) == m.Reply()
    for number, request in enumerate(requests() * 6):
        is_probe = isinstance(request, m.Probe)
        message = plain(replace(request, incarnation=worker.address[1]) if is_probe else request)
        kept = 5 if is_probe else 1  # Its class and its address stay, or it would not get far.
        if (
            rng.random() < 0.8
            and type(rest := mutate(message[kept:], rng, ODD_IN_A_MESSAGE)) is list
        ):
            message[kept:] = rest
        refusers[outcome_of(worker, message if is_probe else worker.envelope(message))] += 1
        worker.seq = dispatcher.sessions[0].received
        if worker.seq > 2**62:  # A probe has used up its own process's seqs.
            worker = Worker(node, str(number), 0, 1)
    assert min(refusers[each] for each in ("decoder", "node", "nobody")) >= 10, refusers
    assert isinstance(worker.ask(m.Describe("t")), m.Description)
    assert all(np.isfinite(t.dump(0, t.end)[2]).all() for t in dispatcher.shard.sparse.values())
    assert all(np.isfinite(t.dump(0, 9)).all() for t in dispatcher.shard.dense.values())
    assert {path.name for path in tmp_path.iterdir()} <= {"root"}


@pytest.mark.parametrize("seed", range(5))
def test_mutated_joins_and_resumes_leave_a_server_its_placement_and_its_tables(seed, caplog):
    rng, refusers = random.Random(seed), Counter()
    node, worker = started("async", "a")
    worker.ask(m.WriteRows("t", 0, np.arange(1), np.float32([5])))
    join = m.Join(ONE_SHARD, 0, 1, (0, "attempt"), "job")
    resume = m.Resume(join, "run", 1, {KEY: m.Progress(1, 1)}, m.Counts(), [create()])
    for number in range(200):
        address = 0, str(number).encode(), 0, 0
        for message in (
            m.Envelope(*address, 1, 0, 0, join),
            m.Probe(*address, 1, [], 1, None, resume),
        ):
            refusers[outcome_of(worker, mutate(plain(message), rng, ODD_IN_A_MESSAGE))] += 1
    assert min(refusers[each] for each in ("decoder", "node", "nobody")) >= 10, refusers
    assert Worker(node, "A", 0, 1, (0, "later")).ask(m.Scan("t", 0, 9)).rows.tolist() == [5]


def test_a_mutated_manifest_with_a_right_checksum_loads_or_is_refused_whole(tmp_path, caplog):
    folder, rng = shutil.copytree(FORMAT_1, tmp_path / "copy"), random.Random(0)
    saved = json.loads((folder / "manifest.json").read_text())
    del saved["checksum"]
    outcomes = []
    for _ in range(600):
        changed = mutate(saved, rng, ODD)
        changed = changed if type(changed) is dict else {}
        (folder / "manifest.json").write_text(
            json.dumps(changed | {"checksum": _checksum(changed)})
        )
        node = None
        try:
            node = new_node(restore=folder, max_memory_bytes=1 << 26)
            node.adopt(ONE_SHARD, 0)
            while node.shards[0].checkpoints.fence.drops_requests():
                work(node)
            outcomes.append(sum(map(len, node.shards[0].shard.sparse.values())))
        except CheckpointError:
            assert node is None or not any(each.shard.table_count for each in node.shards.values())
            outcomes.append(None)
    assert set(outcomes) == {None, 40 + 16}


@pytest.mark.parametrize(
    "data", [b"", b"[" * 100_000, b"\xff\xfe{", b"1" * 10_000, b"[]", b"NaN"], ids=len
)
def test_bytes_that_are_no_manifest_are_refused(data, tmp_path):
    with pytest.raises(CheckpointError, match=r"manifest\.json"):
        CHECKPOINT.decode(data, tmp_path / "manifest.json")
