"""Turns the scores that the service gave into a table and a plot."""

from pathlib import Path

import matplotlib.figure
import pandas as pd
from impressions import DAY_MS

FROZEN = "frozen"


def auc(scores: pd.Series, clicks: pd.Series) -> float:
    """How often a click outscores a miss, with ties as halves. NaN unless both occur."""
    ranks, misses = scores.rank()[clicks == 1], (clicks == 0).sum()
    return (ranks.mean() - (len(ranks) + 1) / 2) / misses if misses else float("nan")


def write(scored: pd.DataFrame, names: list[str], path: Path) -> None:
    """`scored` has each impression's time and label, and a column of scores for each name."""
    overall = {name: auc(scored[name], scored.is_click) for name in names}
    for name, value in overall.items():
        gain = value - overall[FROZEN]
        print(f"{name:>18}: auc {value:.4f} gain {gain:+.4f} impressions {len(scored)}")
    days = scored.groupby((scored.time_ms - scored.time_ms.min()) // DAY_MS + 1)
    daily = pd.DataFrame(
        [{name: auc(part[name], part.is_click) for name in names} for _, part in days],
        list(days.groups),
    )
    figure = matplotlib.figure.Figure((10, 4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    styles = {name: "k--" if name == FROZEN else ".-" for name in names}
    daily.plot(ax=absolute, style=styles, ylabel="AUC of the day", legend=False)
    daily.sub(daily[FROZEN], axis=0).plot(ax=relative, style=styles, ylabel="Gain over frozen")
    figure.supxlabel("Days since the frozen model was exported", fontsize="medium")
    figure.savefig(path)
    print(f"plotted to {path}")
