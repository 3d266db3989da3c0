"""Training loops that are put together at random from torch's idioms, against plain torch."""

import copy

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import exact
from torch import nn, optim
from torch.nn import functional

from fleetps import fleet

ROWS = 12

# None of these is lazy on a sparse gradient, so the oracle's tables can be dense.
RULES = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.05),
    "adagrad": lambda parameters: optim.Adagrad(parameters, 0.05, eps=0.1, lr_decay=0.1),
}


class Loop:
    """Each method whose name begins with a phase is an idiom that may run in that phase."""

    def __init__(self, sparse, wrap, rule, max_norm):
        torch.manual_seed(0)
        self.items = nn.Embedding(ROWS, 3, padding_idx=0, max_norm=max_norm, sparse=sparse)
        self.tags = nn.EmbeddingBag(ROWS, 3, sparse=sparse)
        self.model = nn.ModuleList([self.items, self.tags, nn.Linear(3, 3)])
        self.wrap, self.seen = wrap, []
        self.averaged = optim.swa_utils.AveragedModel(self.model)
        self.optimizer = wrap(RULES[rule](self.model.parameters()))
        self.held = self.items.weight.data[2:5]
        self.snapshot = copy.deepcopy(self.model.state_dict())

    def run(self, steps):
        for loss, backward, gradients, between in steps:
            getattr(self, backward)(getattr(self, loss))
            for idiom in gradients:
                getattr(self, idiom)([p for p in self.model.parameters() if p.grad is not None])
            self.optimizer.step()
            self.optimizer.zero_grad()
            for idiom in between:
                self.seen.append(getattr(self, idiom)())
        return self.seen, self.model.state_dict(), self.averaged.state_dict()

    def hidden(self):
        ids = torch.randint(ROWS, (4, 2))
        return self.model[2](self.items(ids).sum(1) + self.tags(ids.flip(0))).tanh()

    def loss_lookups(self):
        return self.hidden().square().mean()

    def loss_tied(self):
        return functional.cross_entropy(self.hidden() @ self.tags.weight.T, torch.arange(4))

    def loss_l2(self):
        return self.loss_lookups() + self.items.weight.square().mean()

    def loss_functional(self):
        ids, sparse = torch.randint(ROWS, (3,)), self.tags.sparse
        return functional.embedding(ids, self.tags.weight, sparse=sparse).sin().sum()

    def loss_padding(self):
        return self.model[2](self.items(torch.zeros(2, dtype=torch.int64))).sum()

    def backward_once(self, loss):
        loss().backward()

    def backward_twice(self, loss):
        loss().backward()
        self.loss_lookups().backward()

    def backward_perturbed(self, loss):
        clean = self.tags.weight.data.clone()
        self.tags.weight.data += torch.randn(ROWS, 3) / 4
        loss().backward()
        self.tags.weight.data.copy_(clean)

    def backward_frozen(self, loss):
        value = loss()
        self.items.requires_grad_(False)
        value.backward()
        self.items.requires_grad_(True)

    def backward_by_grad(self, loss):
        parameters = list(self.model.parameters())
        gradients = torch.autograd.grad(loss(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # Assigned as it is, a sparse one would lack operations that the oracle's has.
            parameter.grad = None if gradient is None else gradient.to_dense()

    def backward_hooked(self, loss):
        with self.items.weight.register_hook(lambda gradient: gradient * 2):
            loss().backward()

    def gradients_divided(self, parameters):
        for parameter in parameters:
            parameter.grad /= 3

    def gradients_assigned(self, parameters):
        for parameter in parameters:
            parameter.grad = parameter.grad * 2

    def gradients_zeroed(self, parameters):
        parameters[0].grad.data.zero_()

    def gradients_masked(self, parameters):
        parameters[0].grad[:3] = 0

    def gradients_clipped(self, parameters):
        self.seen.append(nn.utils.clip_grad_norm_(parameters, 0.3))

    def gradients_clipped_by_largest(self, parameters):
        self.seen.append(nn.utils.clip_grad_norm_(parameters, 0.1, torch.inf))

    def between_rank(self):
        with torch.no_grad():
            return self.hidden() @ self.items.weight.T

    def between_read_a_view(self):
        return self.held.clone()

    def between_average(self):
        self.averaged.update_parameters(self.model)

    def between_renorm(self):
        self.items.weight.data.renorm_(2, 0, 1.2)

    def between_decay(self):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.mul_(0.9)

    def between_snapshot(self):
        self.snapshot = copy.deepcopy(self.model.state_dict())

    def between_restore(self):
        self.model.load_state_dict(self.snapshot)

    def between_read_state(self):
        return copy.deepcopy(self.optimizer.state.get(self.tags.weight))

    def between_scale_state(self):
        for state in self.optimizer.state.values():
            state["sum"] *= 0.5

    def between_reload_state(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def between_sgd_takes_over(self):
        self.optimizer = self.wrap(RULES["sgd"](self.model.parameters()))

    def between_adagrad_takes_over(self):
        self.optimizer = self.wrap(RULES["adagrad"](self.model.parameters()))


def idioms(phase):
    return st.sampled_from([name for name in vars(Loop) if name.startswith(f"{phase}_")])


STEP = st.tuples(
    idioms("loss"),
    idioms("backward"),
    st.lists(idioms("gradients"), max_size=2),
    st.lists(idioms("between"), max_size=3),
)


@pytest.mark.parametrize("mode", ["async", "sync", "geo"])
@settings(max_examples=60, phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(
    steps=st.lists(STEP, min_size=2, max_size=6),
    sparse=st.booleans(),
    rule=st.sampled_from(list(RULES)),
    max_norm=st.sampled_from([None, None, 1.5]),
    servers=st.integers(1, 3),
)
def test_a_random_loop_equals_plain_torch(mode, steps, sparse, rule, max_norm, servers):
    expected = Loop(False, lambda optimizer: optimizer, rule, max_norm).run(steps)
    strategy = exact(mode=mode, k_steps=2, remote_embeddings="sparse" if sparse else "all")
    fleet.init(servers=servers, strategy=strategy)
    try:
        found = Loop(sparse, fleet.distributed_optimizer, rule, max_norm).run(steps)
    finally:
        fleet.stop_worker()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
