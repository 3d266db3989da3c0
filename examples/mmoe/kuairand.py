"""Reads KuaiRand's CSV files (Gao et al., CIKM 2022; CC BY-SA 4.0) into one table."""

import itertools
import re
from pathlib import Path

import pandas as pd

LOG = ["user_id", "video_id", "date", "hourmin", "tab", "duration_ms", "is_click", "play_time_ms"]
USER = ["user_active_degree", "register_days_range", "follow_user_num_range"]
VIDEO = ["author_id", "video_type", "upload_type", "tag"]


class DataError(Exception):
    pass


def read(folder: Path) -> pd.DataFrame:
    """One row for each impression, with its user's and its video's features."""
    # The random-exposure log is another experiment, with another click rate.
    logs = [path for path in find(folder, "log_") if "random" not in path.name.lower()]
    if not logs:
        raise DataError(f"{folder} has only a random-exposure log. Add a log_standard_*.csv.")
    frame = pd.concat([read_log(path) for path in logs], ignore_index=True)
    for prefix, key, columns in (
        ("user_features", "user_id", USER),
        ("video_features_basic", "video_id", VIDEO),
    ):
        path, *others = find(folder, prefix)
        if others:
            raise DataError(f"{folder} has both {path.name} and {others[0].name}. Keep one.")
        features = read_csv(path, [key, *columns], numbers=[key]).drop_duplicates()
        refuse(path, features, key, features[key].duplicated(), "on one line only")
        frame = frame.merge(features, on=key, how="left")
    return frame


def find(folder: Path, prefix: str) -> list[Path]:
    paths = sorted(p for p in folder.glob("*") if re.fullmatch(rf"{prefix}.*\.csv", p.name, re.I))
    if not paths:
        raise DataError(f"there is no {prefix}*.csv in {folder}. Pass KuaiRand's data folder.")
    return paths


def read_log(path: Path) -> pd.DataFrame:
    log = read_csv(path, LOG, numbers=LOG)
    refuse(path, log, "is_click", log.is_click > 1, "0 or 1")
    refuse(path, log, "hourmin", log.hourmin > 2400, "a time such as 1830")
    refuse(path, log, "date", ~log.date.between(19000101, 29991231), "a day such as 20220425")
    return log


def read_csv(path: Path, columns: list[str], numbers: list[str]) -> pd.DataFrame:
    """The named columns, indexed by line number. The header is the first line with `columns[0]`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = list(itertools.islice(file, 20))
        start = next((n for n, line in enumerate(head) if columns[0] in line.lower()), None)
        if start is None:
            raise DataError(f"{path} has no header with {columns[0]} in its first 20 lines.")
        frame = pd.read_csv(
            path,
            sep=max(",;\t|", key=head[start].count),
            skiprows=start,
            skip_blank_lines=False,
            skipinitialspace=True,
            index_col=False,
            dtype=str,
            encoding="utf-8-sig",
        )
    except (OSError, UnicodeError, pd.errors.ParserError) as error:
        raise DataError(f"cannot read {path} as UTF-8 CSV: {error}") from None
    frame = frame.rename(columns=lambda name: name.strip().lower())
    if missing := [name for name in columns if name not in frame]:
        raise DataError(f"{path} has no column {missing[0]}.")
    frame.index += start + 2
    frame = frame[columns].apply(lambda column: column.fillna("").str.strip().str.lower())
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        raise DataError(f"{path} has a header but no data.")
    for name in numbers:
        values = pd.to_numeric(frame[name], errors="coerce")
        refuse(path, frame, name, ~values.between(0, 2**53) | (values % 1 != 0), "a whole number")
        frame[name] = values.astype("int64")
    return frame


def refuse(path: Path, frame: pd.DataFrame, column: str, is_bad: pd.Series, wanted: str) -> None:
    if is_bad.any():
        line = is_bad.idxmax()
        raise DataError(f"{path}, line {line}: {column} is '{frame[column][line]}', not {wanted}.")
