"""Large dense gradients that leave while backward still runs."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from proxy import Proxy
from support import assert_same, exact
from torch import nn, optim

from fleetps import fleet
from fleetps.transport import codec
from fleetps.transport.ahead import ReceivedAhead, SentAhead
from fleetps.transport.zmq_client import WorkerSockets

STEPS = 6


@pytest.fixture
def sent(monkeypatch):
    """Has the size of each array that was sent ahead, and the sockets that sent it."""
    monkeypatch.setenv("FLEETPS_SHARED_MEMORY", "0")
    calls, send_ahead = [], WorkerSockets.send_ahead

    def noted(sockets, server, values):
        calls.append((values.nbytes, sockets))
        return send_ahead(sockets, server, values)

    monkeypatch.setattr(WorkerSockets, "send_ahead", noted)
    return calls


def train_both(
    strategy, after_backward=lambda model: None, passes=1, before_step=lambda step: None
):
    """Returns the bytes of the model's large parameters."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1200, 1200), nn.Tanh(), nn.Linear(1200, 1000))
    oracle, inputs = copy.deepcopy(model), torch.randn(STEPS, passes, 2, 1200)
    plain, inner = (optim.SGD(each.parameters(), lr=0.5, momentum=0.9) for each in (oracle, model))
    for net, optimizer in (oracle, plain), (model, fleet.distributed_optimizer(inner, strategy)):
        for step, batches in enumerate(inputs):
            if net is model:
                before_step(step)
            for batch in batches:
                net(batch).square().mean().backward()
            after_backward(net)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, oracle)
    return 4 * 1200 * 2200


@pytest.mark.parametrize(("count", "mode", "passes"), [(1, "async", 1), (2, "sync", 3)])
def test_they_leave_in_the_last_backward_pass_and_only_once(processes, sent, count, mode, passes):
    fleet.init(servers=processes.serve(count))
    nbytes = train_both(exact(mode=mode), passes=passes)
    # The first step shows that the worker waits, and the second how many passes a step has.
    assert sum(size for size, _ in sent) == sent[0][1].count_used_ahead() == (STEPS - 2) * nbytes
    assert fleet.stats()["sent_bytes"] < 1.05 * nbytes


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def edit_unseen(model):
    for layer in model[0], model[2]:
        layer.weight.grad.numpy()[::100] += 1e-3


@pytest.mark.parametrize("edit", [clip, edit_unseen])
def test_a_gradient_that_changes_after_backward_goes_again(processes, sent, edit):
    fleet.init(servers=processes.serve())
    nbytes = train_both(exact(), edit)
    assert (sum(size for size, _ in sent), sent[0][1].count_used_ahead()) == (nbytes, 0)


def test_a_step_whose_bucket_was_lost_is_sent_again_whole(processes, sent):
    with contextlib.closing(Proxy(processes.serve()[0])) as proxy:
        fleet.init(servers=proxy.endpoint)
        train_both(exact(), before_step=lambda step: step == 3 and proxy.lose_next("request"))
        assert proxy.breaks == 1
        fleet.stop_worker()


def test_a_worker_that_does_not_wait_for_its_pushes_sends_none(processes, sent):
    fleet.init(servers=processes.serve())
    model = nn.Linear(1200, 1200)
    optimizer = fleet.distributed_optimizer(optim.SGD(model.parameters(), lr=0.1))
    for _ in range(4):
        optimizer.minimize(model(torch.ones(1200)).sum())
    assert not sent


def test_a_server_takes_only_the_frames_of_that_worker_and_step():
    values, worker, server = np.ones(9, np.float32), SentAhead(), ReceivedAhead()
    frames = [b"header", *codec.cut(values)]

    def next_message(peer=None):
        ((tag, frame),) = worker.tag(values)
        assert not peer or server.complete(peer, [tag, frame.buffer]) is None
        return worker.without(frames, {at: sent[0] for at, sent in worker.match(frames).items()})

    assert server.complete(b"a", next_message(b"a")) == frames
    assert server.complete(b"b", next_message(b"a")) is None
    assert server.complete(b"a", next_message()) is None
    message = next_message(b"a")
    with pytest.raises(codec.MalformedMessageError):
        server.complete(b"a", [message[0][:-1], *message[1:]])
