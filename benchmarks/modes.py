"""Trains the small Transformer in each mode, and prints a table and saves a plot.

python benchmarks/modes.py DATA OUT, where DATA is what the example's prepare.py wrote. It takes
about an hour on two cores. A run whose log is in OUT already is not repeated.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "transformer_nist"
PASSES = 12
SYNC = "--local False --sync True learning_rate 0.7 warmup_steps 200"
ASYNC = "--local False --sync False"
MODES = {
    "local": "--local True",
    "sync": SYNC,
    "async": ASYNC,
    "geo": f"{ASYNC} k_steps 8 learning_rate 0.7 warmup_steps 200",
}
# A slow trainer does not change what sync computes, so a few passes give its time.
SLOWED = {"sync-slow": (SYNC, 2), "async-slow": (ASYNC, 16)}
DEADLINE_S = 3600

Passes = list[dict[str, Any]]


def logged(log: Path, command: list[object]) -> str:
    if not log.exists():
        log.parent.mkdir(parents=True, exist_ok=True)
        partial = log.with_suffix(".partial")
        with partial.open("w") as output:
            subprocess.run(
                [sys.executable, *map(str, command)], cwd=log.parent, check=True,
                env=os.environ | {"FLEETPS_SERVERS": "2"}, stdout=output, stderr=output,
                timeout=DEADLINE_S,
            )  # fmt: skip
        partial.rename(log)
    return log.read_text()


def train(data: Path, folder: Path, words: str, passes: int) -> Passes:
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 4 --"
    command = [
        *(torchrun.split() if "--local False" in words else []), EXAMPLE / "train.py",
        "--src_vocab_fpath", data / "cn.dict", "--trg_vocab_fpath", data / "en.dict",
        "--train_file_pattern", data / "train_data/part-*",
        "--val_file_pattern", data / "val_data/part-*",
        "--special_token", "_GO", "_EOS", "_UNK", "--batch_size", 1024, "--pass_num", passes,
        *words.split(), "preset", "small",
    ]  # fmt: skip
    return list(
        map(json.loads, re.findall("progress: (.*)", logged(folder / "train.log", command)))
    )


def bleu(data: Path, folder: Path) -> str:
    model = f"trained_models/pass_{PASSES - 1}.safetensors"
    test = ["--test_file_pattern", data / "test_data/part-*"]
    output = logged(folder / "infer.log", [EXAMPLE / "infer.py", *test, "model_path", model])
    return re.findall(r"BLEU = (\S+)", output)[-1]


def plot(runs: dict[str, Passes], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, passes in runs.items():
        tokens, losses = zip(*((p["tokens"] / 1e6, p["val_loss"]) for p in passes), strict=True)
        axes.plot(tokens, losses, marker=".", label=name)
    axes.set(xlabel="millions of target tokens, over all trainers", ylabel="validation loss")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main(data: Path, out: Path) -> None:
    runs = {}
    print(f"{'':20}{'tokens':>10}{'val loss':>10}{'BLEU':>8}{'staleness':>11}")
    for name, words in MODES.items():
        *_, last = runs[name] = train(data, out / name, words, PASSES)
        print(
            f"{name:20}{last['tokens']:>10}{last['val_loss']:>10.3f}{bleu(data, out / name):>8}"
            f"{last['staleness']:>11.1f}",
            flush=True,
        )
    plot(runs, out / "modes.png")

    slow_sync, slow_async = (
        train(data, out / name, f"{words} slow_trainer 3", passes)
        for name, (words, passes) in SLOWED.items()
    )
    sync_s = slow_sync[-1]["train_s"] / len(slow_sync) * PASSES
    goal = runs["sync"][-1]["val_loss"]
    print(
        f"\nWith one trainer at a quarter of the speed, sync needs {sync_s:.0f} s for {goal:.3f}."
    )
    if reached := next((p for p in slow_async if p["val_loss"] <= goal), None):
        share = reached["train_s"] / sync_s
        print(
            f"Async needs {reached['epoch'] + 1} passes, {reached['train_s']:.0f} s: {share:.2f}."
        )
    else:
        print(f"Async's best is {min(p['val_loss'] for p in slow_async):.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    main(args.data.resolve(), args.out.resolve())
