import copy
import dataclasses
import gc
import math
import threading
import weakref

import pytest
import torch
from support import Net, assert_same, batches, exact, plain_step
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import fleetps
from fleetps import FleetError, fleet, trace_nonfinite


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class Apply(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@dataclasses.dataclass(slots=True)
class Output:
    value: torch.Tensor


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


def root_of_zero(x):
    """Finite, with an infinite gradient."""
    return (x - x.detach()).sqrt()


def report(model, step):
    with pytest.raises(FleetError) as caught, trace_nonfinite(model):
        step()
    assert type(caught.value) is FleetError
    return str(caught.value)


def assert_unchanged_by_tracing(model, step):
    """`step(model)` raises nothing, and gives the same bits and gradients as without the trace."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = step(twin)
    torch.manual_seed(1)
    with trace_nonfinite(model):
        actual = step(model)
    torch.testing.assert_close(
        (actual, [p.grad for p in model.parameters()], model.state_dict()),
        (expected, [p.grad for p in twin.parameters()], twin.state_dict()),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_module_value_index_and_line_are_named(device, dtype, mode):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Apply(lambda x: x.sqrt()), nn.Tanh()))
    with mode():
        x = torch.tensor([[1, 1], [-1, 1]], dtype=dtype, device=device)
        message = report(model, lambda: model(x))
    assert message.startswith(f"'1.0' (Apply) made nan at [1, 0] in forward, in sqrt at {__file__}")
    assert "Apply(lambda x: x.sqrt())" in message
    assert "Its input and its weights were finite" in message


def test_an_overflow_is_named(device):
    model = Apply(torch.exp)
    x = torch.tensor([1, 12], dtype=torch.float16, device=device)
    assert report(model, lambda: model(x)).startswith("the model (Apply) made inf at [1]")


def test_a_bad_keyword_input_is_told_from_the_modules_own_fault(device):
    model, x = nn.Linear(2, 2).to(device), torch.tensor([0, math.nan], device=device)
    assert "Its input was already bad: nan at [1]" in report(model, lambda: model(input=x))


@pytest.mark.parametrize(
    "load", [torch.tensor, lambda data: torch.tensor([data])[0].half().float()]
)
def test_bad_data_loaded_in_the_block_is_a_bad_input(load):
    model = nn.Linear(2, 2)
    message = report(model, lambda: model(load([0, math.nan])))
    assert "Its input was already bad: nan at [1]" in message
    assert "Check the data" in message


def test_a_weight_spoiled_in_the_block_is_traced_to_the_update():
    model = nn.Linear(1, 1)

    def step():
        model.bias.grad = torch.tensor([-3e38])
        torch.optim.SGD(model.parameters(), lr=10).step()
        model(torch.ones(1))

    message = report(model, step)
    assert "lr=10).step()" in message
    assert "Its weights were already bad: 'bias' has inf at [0]" in message


@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_bad_weight_or_buffer_is_named(device, name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device).eval()
    model.state_dict()[name][1] = math.nan
    message = report(model, lambda: model(torch.ones(3, 2, device=device)))
    assert f"Its weights were already bad: '{name}' has nan at [1" in message


def test_a_bad_weight_of_a_child_that_is_never_called_is_named():
    model, x = nn.MultiheadAttention(4, 2), torch.ones(3, 4)
    model.out_proj.weight.data[2, 1] = math.nan
    assert "'out_proj.weight' has nan at [2, 1]" in report(model, lambda: model(x, x, x))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.sqrt_(),
        lambda x: (x[1].sqrt_(), x)[1],
        lambda x: (x.__setitem__(1, x[1].sqrt()), x)[1],
        lambda x: torch.sqrt(x, out=x),
    ],
)
def test_overwriting_an_input_does_not_put_the_blame_on_it(device, spoil):
    model = Apply(spoil)
    message = report(model, lambda: model(torch.tensor([1.0, -1.0], device=device)))
    assert "in sqrt" in message
    assert "Its input and its weights were finite" in message


def test_a_parent_is_blamed_for_its_own_code_between_children(device):
    block = Apply(lambda x: block.b(block.a(x).sub(9).log()), a=nn.Tanh(), b=nn.Tanh())
    model = nn.Sequential(block)
    message = report(model, lambda: model(torch.ones(2, device=device)))
    assert message.startswith("'0' (Apply) made nan at [0] in forward, in log")
    assert "The output of '0.b' (Tanh)" in message


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (None, 3, "text", [{"deep": x}]),
        Output,
        lambda x: torch.distributions.Normal(x, 1, validate_args=False),
        lambda x: pack_sequence([x]),
        lambda x: x.to_sparse(),
        lambda x: x[None].to_sparse_csr(),
        lambda x: x.to(torch.complex64),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_any_kind_of_output_is_checked(wrap):
    model = Apply(lambda x: wrap(x.sqrt()))
    with trace_nonfinite(model):
        model(torch.ones(2))
    assert "made nan at [1]" in report(model, lambda: model(torch.tensor([1.0, -1.0])))


def test_a_sparse_value_is_named_by_its_dense_index():
    model, x = nn.Identity(), torch.tensor([[0, 1], [0, math.nan]]).to_sparse()
    assert "nan at [1, 1]" in report(model, lambda: model(x))


@pytest.mark.parametrize(
    "x", [torch.arange(3), torch.ones(2).bool(), torch.empty(0, 3), torch.empty(2, device="meta")]
)
def test_tensors_that_can_hold_no_nan_pass(x):
    model = Apply(torch.clone)
    with trace_nonfinite(model):
        assert model(x).shape == x.shape


def test_a_nan_in_the_loss_is_named_with_its_line(device):
    model = nn.Tanh()
    x = torch.ones(2, device=device, requires_grad=True)
    message = report(model, lambda: model(x).neg().log().sum().backward())
    assert message.startswith("code outside the model made nan at [0] in forward, in log")
    assert "The loss has nan" in message


def test_a_finite_loss_with_a_nan_gradient_is_traced_to_its_line(device):
    model = nn.Linear(1, 2, bias=False).to(device)
    model.weight.data = torch.tensor([[0.0], [-90.0]], device=device)

    def step():
        probabilities = model(torch.ones(1, device=device)).softmax(0)
        loss = probabilities.log()[1]
        assert loss.isfinite()
        loss.backward()

    message = report(model, step)
    assert message.startswith("code outside the model made inf at [1] in backward (LogBackward0)")
    assert "loss = probabilities.log()[1]" in message
    assert "The gradient of 'weight' has nan" in message


@pytest.mark.parametrize("function", [root_of_zero, BadBackward.apply])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_backward_names_the_module_with_or_without_checkpoints(device, function, reentrant, inside):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2), Apply(function))
    model.to(device)
    first, rest = (model, nn.Identity()) if inside else (model[:3], model[3])

    def step():
        x = torch.ones(2, device=device, requires_grad=True)
        x = first(x) if reentrant is None else checkpoint(first, x, use_reentrant=reentrant)
        rest(x).sum().backward()

    message = report(model, step)
    assert message.startswith("'3' (Apply) made")
    assert "in backward" in message


def test_a_gradient_that_is_bad_only_for_a_parameter_is_found(device):
    model = nn.Sequential(nn.Linear(1, 1)).to(device)
    model[0].weight.data.fill_(1e-30)
    x = torch.full((1, 1), 1e30, device=device)
    message = report(model, lambda: (model(x) * 1e30).sum().backward())
    assert message.startswith("'0' (Linear) made inf at [0, 0] in backward")
    assert "The gradient of '0.weight'" in message


def test_autograd_grad_is_traced():
    model, x = Apply(root_of_zero), torch.ones(1, requires_grad=True)
    assert "SqrtBackward0" in report(model, lambda: torch.autograd.grad(model(x), x))


def test_a_stale_gradient_is_not_blamed_on_this_step():
    model = nn.Linear(1, 1)
    model.bias.grad = torch.tensor([math.nan])
    assert "zero_grad()" in report(model, lambda: model(torch.ones(1)).backward())


def test_a_loss_from_before_the_block_is_not_blamed_on_the_wrong_code():
    model = nn.Sequential(nn.Linear(1, 1), Apply(root_of_zero))
    assert "before the block" in report(model, model(torch.ones(1)).backward)
    assert "before the block" in report(model, (model(torch.ones(1)) / 0).backward)


def test_a_shared_module_is_checked_at_every_call():
    shared = Apply(torch.log)
    model = nn.Sequential(shared, shared)
    assert report(model, lambda: model(torch.tensor(0.5))).startswith("'0' (Apply) made nan in")


@pytest.mark.parametrize(
    "sample",
    [
        lambda p: torch.multinomial(p, 1),
        lambda p: torch.distributions.Categorical(p).sample(),
        lambda p: fleetps.multinomial(p, 1),
        lambda p: fleetps.Categorical(probs=p).sample(),
    ],
)
def test_a_samplers_refusal_is_traced_to_where_the_nan_was_born(sample):
    model = Apply(lambda x: sample(x / x.sum()))
    assert "made nan at [0] in forward, in div" in report(model, lambda: model(torch.zeros(2)))


def test_a_masked_policy_is_no_alarm_and_draws_the_same(device):
    def step(model):
        policy = model(torch.randn(50, 4, device=device))
        actions = policy.sample()
        (policy.log_prob(actions) + policy.entropy()).sum().backward()
        return actions

    illegal = torch.tensor([True, False, False], device=device)
    head = Apply(lambda x: fleetps.Categorical(logits=x.masked_fill(illegal, -math.inf)))
    assert_unchanged_by_tracing(nn.Sequential(nn.Linear(4, 3), head).to(device), step)


def test_other_errors_pass_through_and_a_caught_one_leaves_no_trace():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"), trace_nonfinite(model):
        model(torch.full((1, 3), math.nan))

    def step():
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        (model(torch.ones(2)) * math.nan).sum().backward()

    assert report(model, step).startswith("code outside the model")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 0, x.detach().log(), x),
        lambda x: x.relu().sqrt(),
        lambda x: x.masked_fill(x < x.mean(), math.inf).amin(),
        lambda x: torch.vmap(torch.sin)(x),
    ],
)
def test_a_bad_value_that_is_discarded_is_no_alarm(device, function):
    def step(model):
        model(torch.randn(8, 4, device=device)).sum().backward()

    assert_unchanged_by_tracing(nn.Sequential(nn.Linear(4, 4), Apply(function)).to(device), step)


@pytest.mark.parametrize("training", [True, False])
def test_a_causal_mask_is_no_alarm(device, training):
    def step(model):
        mask = nn.Transformer.generate_square_subsequent_mask(5, device)
        out = model(torch.randn(2, 5, 8, device=device), src_mask=mask)
        out.square().sum().backward()
        return out

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert_unchanged_by_tracing(layer.to(device).train(training), step)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_fused_inference_differs_only_by_rounding_and_at_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with trace_nonfinite(model):
        traced = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(traced[~padding], model(x, src_key_padding_mask=padding)[~padding])


def test_masked_logits_pass_until_a_whole_row_is_masked(device):
    model = nn.Sequential(Apply(lambda x: x.masked_fill(x < 0, -math.inf)), nn.Softmax(0))
    with trace_nonfinite(model):
        assert model(torch.tensor([-1.0, 1.0], device=device)).tolist() == [0, 1]
    message = report(model, lambda: model(-torch.ones(2, device=device)))
    assert message.startswith("'1' (Softmax) made nan")
    assert "'0' (Apply) made -inf at [0] in forward, in masked_fill" in message


@pytest.mark.parametrize("reentrant", [False, True])
def test_tracing_changes_no_result(device, reentrant):
    def step(model):
        x = torch.randn(6, 4, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            out, _ = model[4](checkpoint(model[:4], x, use_reentrant=reentrant).float())
        out.float().sum().backward()
        return out, x.grad

    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.GRU(4, 2)
    assert_unchanged_by_tracing(nn.Sequential(*layers).to(device), step)


def test_lazy_modules_initialise():
    model = nn.LazyLinear(2)
    with trace_nonfinite(model):
        assert model(torch.ones(3)).shape == (2,)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(
            lambda m: torch.jit.trace(m, torch.ones(1)),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="torch has dropped it"
            ),
        ),
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_scripted_and_compiled_models_are_traced(convert):
    model = convert(nn.Sequential(Apply(torch.sqrt)))
    model(torch.ones(1))
    assert "made nan at [0]" in report(model, lambda: model(-torch.ones(1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fleetps.SparseEmbedding("t", 2),
        lambda: fleetps.SparseEmbeddingBag("t", 2),
        lambda: nn.Embedding(9, 2, sparse=True),
        lambda: nn.EmbeddingBag(9, 2, sparse=True),
    ],
)
def test_a_tables_bad_gradient_is_found_and_training_goes_on(make):
    model, ids = nn.Sequential(make(), Apply(root_of_zero)), torch.tensor([[3, 5]])
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=1), exact())
    before = model[0](ids).detach()
    message = report(model, lambda: optimizer.minimize(model(ids).sum()))
    assert message.startswith("'1' (Apply) made inf")
    assert "The gradient of '0." in message and "at [3, 0]" in message
    optimizer.minimize(model[0](ids).sum())
    assert -2.1 < (model[0](ids) - before).min() <= (model[0](ids) - before).max() < -0.4


def test_distributed_training_in_the_block_equals_plain_torch():
    oracle = Net()
    model, plain = copy.deepcopy(oracle), torch.optim.SGD(oracle.parameters(), lr=0.1)
    with trace_nonfinite(model):
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = fleet.distributed_optimizer(sgd, exact())
        for batch in batches(4):
            optimizer.minimize(model(batch))
            plain_step(oracle(batch), plain)
    assert_same(model, oracle)


def test_a_backward_on_another_thread_is_traced():
    model, errors = nn.Sequential(nn.Linear(1, 1), Apply(root_of_zero)), []

    def backward(loss):
        with pytest.raises(FleetError) as caught:
            loss.backward()
        errors.append(str(caught.value))

    with trace_nonfinite(model):
        thread = threading.Thread(target=backward, args=[model(torch.ones(1))])
        thread.start()
        thread.join()
    assert errors[0].startswith("'1' (Apply) made inf")


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_traced_after_the_block(fails):
    model, losses = nn.Sequential(nn.Linear(1, 1), Apply(root_of_zero)), []

    def step():
        losses.append(model(torch.ones(1)))
        model(torch.tensor([math.nan if fails else 1.0]))

    if fails:
        report(model, step)
    else:
        with trace_nonfinite(model):
            step()
    losses[0].backward()
    assert not model[0].weight.grad.isfinite().any()
    assert model(torch.tensor([math.nan])).isnan()
    assert not modules._has_any_global_hook()


def test_a_long_block_keeps_no_old_graph():
    model = nn.Linear(2, 2)
    with trace_nonfinite(model):
        x = torch.ones(2, requires_grad=True)
        model(x).exp().sum()
        held = weakref.ref(x)
        del x
        gc.collect()
        assert held() is None


def test_something_other_than_a_model_is_refused():
    with pytest.raises(TypeError, match="takes the model"), trace_nonfinite(torch.ones(1)):
        pass
