"""Impressions as tensors, from KuaiRand's table or from a generated one."""

from collections.abc import Iterator
from typing import NamedTuple

import kuairand
import numpy as np
import pandas as pd
import torch
from torch import Tensor

MAX_TAGS = 4
TEST_DAYS = 2


class Samples(NamedTuple):
    features: Tensor  # [samples, features]: rows of the one table that all features share.
    tags: Tensor  # [samples, MAX_TAGS]: rows of the same table. 0 is padding.
    click: Tensor
    duration: Tensor  # log(1 + seconds watched)

    def take(self, index: Tensor) -> "Samples":
        return Samples(*(column[index] for column in self))

    def batches(self, order: Tensor, size: int) -> Iterator["Samples"]:
        return map(self.take, order.split(size) if len(order) else ())


def generate(count: int = 60_000) -> pd.DataFrame:
    """A click log with KuaiRand's columns, in which users and videos have hidden tastes."""
    rng, users, videos = np.random.default_rng(0), 1000, 600
    user, video = rng.integers(users, size=count), rng.zipf(1.3, count) % videos
    author, tab, topic = video % 97, rng.integers(4, size=count), video % 12
    logit = rng.normal(size=users)[user] + rng.normal(size=videos)[video] + 0.4 * tab - 0.8
    logit += np.where(user % 12 == topic, 1.0, 0.0)
    click = rng.random(count) < 1 / (1 + np.exp(-logit))
    length_ms = rng.lognormal(10.5, 0.8, videos)[video]
    return pd.DataFrame(
        {
            "user_id": user,
            "video_id": video,
            "date": 20220501 + np.arange(count) * 14 // count,
            "hourmin": rng.integers(24, size=count) * 100,
            "tab": tab,
            "duration_ms": length_ms,
            "is_click": click,
            "play_time_ms": length_ms * np.where(click, 0.7, 0.05) * rng.lognormal(0, 0.5, count),
            "tag": topic.astype(str),
        }
        | {name: user % (4 + n) for n, name in enumerate(kuairand.USER)}
        | {"author_id": author, "video_type": video % 2, "upload_type": video % 5}
    )


def encode(frame: pd.DataFrame) -> tuple[Samples, Samples, int]:
    """The training samples, the last days' for the test, and the number of table rows."""
    days = np.unique(frame.date)
    if len(days) <= TEST_DAYS:
        raise kuairand.DataError(
            f"the logs span {len(days)} days. The test alone takes {TEST_DAYS}."
        )
    is_test = (frame.date >= days[-TEST_DAYS]).to_numpy()
    # Play time, and the labels that follow from it, are never inputs.
    frame = frame.assign(
        hour=frame.hourmin // 100, length=np.round(3 * np.log1p(frame.duration_ms))
    )
    names = ["user_id", "video_id", "tab", "hour", "length", *kuairand.USER, *kuairand.VIDEO[:-1]]
    rows, columns = 1, []
    for name in names:
        codes, values = pd.factorize(frame[name], use_na_sentinel=False)
        columns.append(codes + rows)
        rows += len(values)
    tags = frame.tag.str.split(",", expand=True).reindex(columns=range(MAX_TAGS)).to_numpy()
    codes, values = pd.factorize(np.where(tags == "", None, tags).ravel())
    samples = Samples(
        torch.tensor(np.stack(columns, 1)),
        torch.tensor(np.where(codes < 0, 0, codes + rows).reshape(-1, MAX_TAGS)),
        torch.tensor(frame.is_click.to_numpy(np.float32)),
        torch.tensor(np.log1p(frame.play_time_ms.to_numpy(np.float32) / 1000)),
    )
    train, test = samples.take(torch.tensor(~is_test)), samples.take(torch.tensor(is_test))
    return train, test, rows + len(values)
