"""A log of impressions in time order: KuaiRand's (Gao et al., CIKM 2022), or a generated one."""

from pathlib import Path

import numpy as np
import pandas as pd

INPUTS = ["user_id", "video_id", "tab", "hourmin", "duration_ms"]
COLUMNS = [*INPUTS, "time_ms", "is_click"]
MINUTE_MS, DAY_MS = 60_000, 86_400_000


class DataError(Exception):
    pass


def read(folder: Path) -> pd.DataFrame:
    # The random-exposure log is another experiment, with another click rate.
    paths = [path for path in sorted(folder.glob("log_*.csv")) if "random" not in path.name]
    if not paths:
        raise DataError(f"there is no log_*.csv in {folder}. Pass KuaiRand's data folder.")
    log = pd.concat(map(read_log, paths))
    return log.sort_values("time_ms", kind="stable", ignore_index=True)


def read_log(path: Path) -> pd.DataFrame:
    try:
        log = pd.read_csv(path, usecols=COLUMNS, dtype="int64", encoding="utf-8-sig")
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"{path} must be UTF-8 CSV, with a header and whole numbers in the columns "
            f"{', '.join(COLUMNS)}: {error}"
        ) from None
    if (log < 0).any(axis=None) or (log.is_click > 1).any():
        raise DataError(f"{path} has a negative number, or an is_click that is neither 0 nor 1.")
    return log


def generate(count: int = 40_000, days: int = 4) -> pd.DataFrame:
    """Users have fixed tastes. New videos keep coming, and each is shown for about half a day."""
    rng, users, videos = np.random.default_rng(0), 300, 100 * days
    time_ms = np.sort(rng.integers(days * DAY_MS, size=count))
    user, tab = rng.integers(users, size=count), rng.integers(3, size=count)
    video = time_ms * videos // (days * DAY_MS) + rng.integers(50, size=count)
    logit = rng.normal(size=users)[user] + 1.5 * rng.normal(size=videos + 50)[video] + 0.3 * tab
    columns = {
        "user_id": user,
        "video_id": video,
        "tab": tab,
        "hourmin": time_ms // 3_600_000 % 24 * 100,
        "duration_ms": rng.integers(5_000, 200_000, videos + 50)[video],
        "time_ms": time_ms,
        "is_click": (rng.random(count) < 1 / (1 + np.exp(-logit))).astype(np.int64),
    }
    return pd.DataFrame(columns)
