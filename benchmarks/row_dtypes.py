"""The test AUC of the MMoE and CTR examples' models, with rows of 32 and of 16 bits.

    python benchmarks/row_dtypes.py --kuairand KuaiRand-Pure/data --criteo criteo.tsv

One worker trains each, and waits for every push. So a seed's runs differ in their rows' type alone.
"""

import argparse
import functools
import importlib
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import fleetps
from fleetps import fleet

EXAMPLES = Path(__file__).parent.parent / "examples"
ROW_DTYPES = "float32", "bfloat16", "float16"
Run = Callable[[int, str], float]  # From a seed and a row dtype to the AUC.


def modules_of(example: str, *names: str) -> list:
    sys.path.insert(0, str(EXAMPLES / example))
    return list(map(importlib.import_module, names))


def minimizer(model: nn.Module) -> Callable[[torch.Tensor], object]:
    adam = torch.optim.Adam(model.parameters(), 1e-3)
    return fleet.distributed_optimizer(adam, fleet.DistributedStrategy(max_pending=0)).minimize


def mmoe(folder: Path) -> Run:
    """The example has stock embeddings, so here they become named ones with the same start."""
    data, kuairand, net = modules_of("mmoe", "data", "kuairand", "model")
    train, test, rows = data.encode(kuairand.read(folder))

    def run(seed: int, row_dtype: str) -> float:
        model = net.MMoE(rows, train.features.shape[1])
        options = {"initializer": "normal", "seed": seed, "row_dtype": row_dtype}
        model.table = fleetps.SparseEmbedding("rows", 16, **options)
        model.tags = fleetps.SparseEmbeddingBag("rows", 16, mode="mean", padding_idx=0, **options)
        minimize = minimizer(model)
        for _ in range(2):
            for batch in train.batches(torch.randperm(len(train.click)), 256):
                minimize(net.losses(*model(batch), batch)["total_loss"])
        with torch.no_grad():
            (everything,) = test.batches(torch.arange(len(test.click)), len(test.click))
            return net.Scores().add(model.eval()(everything)[0], test.click).auc()

    return run


def ctr(path: Path) -> Run:
    clicks, dnn = modules_of("ctr_dnn", "clicks", "dnn")

    @functools.lru_cache(1)
    def split(seed: int) -> tuple[list, list]:
        random.Random(seed).shuffle(lines := path.read_text().splitlines(keepends=True))
        with tempfile.TemporaryDirectory() as folder:
            (test := Path(folder, "test.tsv")).write_text("".join(lines[: len(lines) // 5]))
            (train := Path(folder, "train.tsv")).write_text("".join(lines[len(lines) // 5 :]))
            batches = list(clicks.read([train], "criteo", 128, seed=seed))
            return batches, list(clicks.read([test], "criteo"))

    def run(seed: int, row_dtype: str) -> float:
        model, (train, test) = dnn.DNN(), split(seed)
        model.table = None  # The name is free again.
        model.table = fleetps.SparseEmbeddingBag("slots", dnn.DIM, row_dtype=row_dtype)
        minimize = minimizer(model)
        for batch in train:
            minimize(nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label))
        with torch.no_grad():
            scores = torch.cat([model.eval()(batch) for batch in test])
        return dnn.auc(scores.numpy(), torch.cat([batch.label for batch in test]).numpy() == 1)

    return run


def report(name: str, run: Run, seeds: int) -> None:
    aucs = torch.empty(seeds, len(ROW_DTYPES), dtype=torch.float64)
    for seed in range(seeds):
        for column, row_dtype in enumerate(ROW_DTYPES):
            torch.manual_seed(seed)
            fleet.init()
            aucs[seed, column] = run(seed, row_dtype)
            fleet.stop_worker()
    for row_dtype, each in zip(ROW_DTYPES, aucs.T, strict=True):
        lost = aucs[:, 0] - each
        print(
            f"{name}, {row_dtype}: AUC {each.mean():.4f}, lost {lost.mean():+.5f} "
            f"({lost.min():+.5f} to {lost.max():+.5f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kuairand", type=Path, metavar="DIR", help="for the MMoE")
    parser.add_argument("--criteo", type=Path, metavar="FILE", help="for the CTR model")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not (args.kuairand or args.criteo):
        parser.error("give --kuairand, --criteo or both")
    torch.set_num_threads(1)
    for name, start, path in (("MMoE", mmoe, args.kuairand), ("CTR", ctr, args.criteo)):
        if path:
            report(name, start(path), args.seeds)


if __name__ == "__main__":
    main()
