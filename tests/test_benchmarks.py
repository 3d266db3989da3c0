"""The arena's logic, at toy sizes. Nothing here depends on how long anything takes."""

import importlib

import psutil
import pytest
from support import ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_teams_take_turns_and_leave_no_process_behind(module, tmp_path):
    teams, before = module("teams"), set(psutil.Process().children(recursive=True))
    pair = teams.floor("floor", 1), teams.plain("fleetps", 1, FLEETPS_SHARED_MEMORY="0")
    for team in pair:
        team.learns_to = 0.69  # A coin's loss is 0.693.
    turns = module("arena").contest(pair, rounds=2, steps=40)
    assert {name: len(each) for name, each in turns.items()} == {"floor": 2, "fleetps": 2}
    assert all(turn.loopback_mb > 2 and turn.server_ms > 0 for turn in turns["fleetps"])
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_team_whose_loss_does_not_fall_far_enough_fails_the_contest(module):
    (team := module("teams").floor("the floor", 1)).learns_to = 0.1
    with pytest.raises(SystemExit, match=r"the loss of the floor stayed above 0\.1"):
        module("arena").contest([team], rounds=1, steps=2)


def test_a_team_that_dies_is_named_with_its_output(module):
    arena = module("arena")
    (team := arena.Team("the absent", 1)).seat(arena.player("nobody"), 0, 1)
    with pytest.raises(SystemExit, match=r"(?s)the absent failed.*nobody\.py"):
        arena.contest([team], rounds=1, steps=2)


@pytest.mark.parametrize(
    ("goal", "verdict"),
    [
        ({"at_least": 2}, "met"),
        ({"at_least": 2.1}, "MISSED"),
        ({"at_most": 2}, "met"),
        ({"at_most": 1.9}, "MISSED"),
    ],
)
def test_a_verdict_goes_by_the_median_of_each_rounds_ratio(module, goal, verdict):
    targets, turn = module("targets"), module("arena").Turn
    turns = {"peer": [1, 8, 90], "ours": [1, 4, 3]}  # The ratio of the medians is 2.67.
    turns = {name: [turn(ms, 0, 0, 0) for ms in each] for name, each in turns.items()}
    result = targets.Result("speed", targets.times(turns, "peer", "ours"), **goal)
    assert result.verdict().endswith(verdict)
