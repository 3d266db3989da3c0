"""The recipes of docs/accelerate.md, which train in sync mode where that gives an exact answer."""

import functools
import importlib.util
import re

import pytest
import torch
from accelerate import Accelerator
from support import ROOT
from torch import nn
from torch.utils.data import DistributedSampler

import fleetps
from fleetps import fleet

PAGE = (ROOT / "docs" / "accelerate.md").read_text()
ACCELERATE, LIGHTNING = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.S)
START = "torch.manual_seed(0)\nfleet.init(strategy=fleet.DistributedStrategy(mode='sync'))"
USERS = torch.arange(2048) % 100

needs_lightning = pytest.mark.skipif(
    not importlib.util.find_spec("lightning"), reason="pip install lightning"
)


def new_model():
    return nn.Sequential(fleetps.SparseEmbedding("user", 8), nn.Linear(8, 1))


def accelerates_share(worker, workers, epoch):
    return USERS.view(-1, 32)[worker::workers]


def lightnings_share(worker, workers, epoch):
    sampler = DistributedSampler(USERS, workers, worker)
    sampler.set_epoch(epoch)
    return USERS[list(sampler)].view(-1, 32)


def in_plain_torch(share, workers_by_epoch):
    """Each worker accumulates two batches and clips, and a step takes the workers' mean."""
    torch.manual_seed(0)
    initial, head = new_model()
    rows = nn.Parameter(initial(torch.arange(100)).detach())
    parameters = [rows, *head.parameters()]
    optimizers = [torch.optim.SparseAdam([rows], 0.02), torch.optim.Adam(head.parameters(), 0.02)]
    for epoch, workers in enumerate(workers_by_epoch):
        shares = [share(worker, workers, epoch).reshape(-1, 64) for worker in range(workers)]
        for step in torch.stack(shares, 1):
            clipped = []
            for users in step:
                (head(rows[users])[:, 0] - users % 3 / 2).square().mean().backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                clipped.append([parameter.grad for parameter in parameters])
                for optimizer in optimizers:
                    optimizer.zero_grad()
            for parameter, *gradients in zip(parameters, *clipped, strict=True):
                parameter.grad = sum(gradients) / workers
            rows.grad = rows.grad.to_sparse(1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return rows, head


def run(processes, script, workers):
    """A recipe always loads the rows with the dense weights, so it must not be told otherwise."""
    start = functools.partial(processes.torchrun, workers) if workers > 1 else processes.python
    assert "of another time" not in start(script, CUDA_VISIBLE_DEVICES="").finish()


def train_on_two_workers_and_resume_on_one(processes, first, second):
    for name, recipe in (("first.py", first), ("second.py", second)):
        (processes.folder / name).write_text(recipe.replace("fleet.init()", START))
    run(processes, "first.py", workers=2)
    run(processes, "second.py", workers=1)
    return processes.folder / "exported"


def assert_trained_as(model, rows, head):
    torch.testing.assert_close(model[0](torch.arange(100)), rows, rtol=0, atol=1e-4)
    torch.testing.assert_close(model[1].state_dict(), head.state_dict(), rtol=0, atol=1e-4)


def test_accelerate_trains_and_resumes_as_plain_torch_does(processes):
    recipe = ACCELERATE.replace("range(3)", "range(1)")
    exported = train_on_two_workers_and_resume_on_one(processes, recipe, recipe)
    expected = in_plain_torch(accelerates_share, [2, 1])
    assert_trained_as(fleetps.load_inference_model(new_model(), exported), *expected)


def test_an_optimizer_that_accelerate_has_prepared_is_refused_and_left_as_it_was():
    weight = nn.Parameter(torch.zeros(2))
    prepared = Accelerator(cpu=True).prepare(inner := torch.optim.SGD([weight], 1.0))
    with pytest.raises(fleetps.ConfigurationError, match=r"AcceleratedOptimizer.*Pass that inner"):
        fleet.distributed_optimizer(prepared)
    fleet.distributed_optimizer(inner).minimize(weight.sum())
    fleet.stop_worker()
    assert weight.tolist() == [-1, -1]


@needs_lightning
def test_lightning_trains_and_resumes_as_plain_torch_does(processes):
    recipes = [LIGHTNING.replace("max_epochs=3", f"max_epochs={n}") for n in (1, 2)]
    exported = train_on_two_workers_and_resume_on_one(processes, *recipes)
    expected = in_plain_torch(lightnings_share, [2, 1])
    model = fleetps.load_inference_model(nn.ModuleDict({"net": new_model()}), exported)
    assert_trained_as(model.net, *expected)


FITTING_AGAIN = """
trainer = lightning.Trainer(
    strategy=FleetStrategy(),
    devices=2,
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
)
trainer.fit(model, loader, ckpt_path="checkpoints/epoch=0-step=16.ckpt")
fleet.barrier_worker()
fleet.save_inference_model("exported")
fleet.stop_worker()
"""


@needs_lightning
def test_a_second_fit_in_one_job_goes_back_to_its_checkpoint(processes):
    first = LIGHTNING.replace("fleet.init()", START).replace("save_last=True", "save_top_k=-1")
    script = first.partition("\nfleet.barrier_worker()")[0] + FITTING_AGAIN
    (processes.folder / "twice.py").write_text(script)
    run(processes, "twice.py", workers=2)
    model = nn.ModuleDict({"net": new_model()})
    fleetps.load_inference_model(model, processes.folder / "exported")
    assert_trained_as(model.net, *in_plain_torch(lightnings_share, [2, 2]))


SCORING = """
class Scored(Model):
    def __init__(self):
        super().__init__()
        self.stock = torch.nn.Embedding(100, 1, sparse=True)

    def predict_step(self, batch):
        return (self.net(batch[0]) + self.stock(batch[0]))[:, 0]

    def training_step(self, batch):
        return (self.predict_step(batch) - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    test_step = validation_step


fleet.init()
users = torch.arange(256) % 100
loader = DataLoader(TensorDataset(users, users % 3 / 2), batch_size=32)
saving = lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)
trainer = lightning.Trainer(
    strategy=FleetStrategy(), devices=fleet.worker_num(), max_epochs=3, callbacks=saving
)
model, found = Scored(), []
if fleet.worker_num() > 1:
    trainer.fit(model, loader)
for call, epoch in ("validate", 0), ("test", 1), ("predict", 0), ("predict", 2), ("test", 2):
    result = getattr(trainer, call)(model, loader, ckpt_path=f"checkpoints/epoch={epoch}.ckpt")
    found.append((epoch, torch.cat(result) if call == "predict" else result[0]["loss"]))
torch.save(found, f"{fleet.worker_index()}-of-{fleet.worker_num()}.pt")
fleet.stop_worker()
"""


def scores_of(checkpoint, users):
    """Computes them in plain torch, from the servers' checkpoint alone."""
    fleet.init()
    model = nn.ModuleDict({"net": new_model(), "stock": nn.Embedding(100, 1, sparse=True)})
    fleet.distributed_optimizer(torch.optim.Adam(fleet.distributed_model(model).parameters()))
    fleet.load_model(checkpoint)
    _, rows = model.net[0].export()
    fleet.stop_worker()
    return (model.net[1](rows[users]) + model.stock(users))[:, 0].detach()


@needs_lightning
def test_lightning_evaluates_the_checkpoint_that_it_is_given(processes):
    """It does so after `fit` on two async workers, and in a new job that has not trained."""
    (processes.folder / "score.py").write_text(LIGHTNING.partition("fleet.init()")[0] + SCORING)
    run(processes, "score.py", workers=2)
    run(processes, "score.py", workers=1)
    users, folder = USERS[:256], processes.folder / "checkpoints"
    scores = [scores_of(folder / f"epoch={epoch}.ckpt.servers", users) for epoch in range(3)]
    assert not scores[0].allclose(scores[2], atol=0.01)
    for worker, workers in (0, 2), (1, 2), (0, 1):
        for epoch, found in torch.load(processes.folder / f"{worker}-of-{workers}.pt"):
            if isinstance(found, float):
                loss = (scores[epoch] - users % 3 / 2).square().mean().item()
                assert found == pytest.approx(loss, rel=1e-5)
            else:
                torch.testing.assert_close(found, scores[epoch][worker::workers])
