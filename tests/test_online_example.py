import importlib
import re

import pytest
from support import ROOT

from fleetps import fleet

EXAMPLE = ROOT / "examples" / "online"
HEADER = "user_id,video_id,tab,hourmin,duration_ms,time_ms,is_click\n"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module


def test_a_fresher_model_scores_better_and_never_sees_a_label_first(processes):
    """A day's delta comes after the last impression, so that model must equal the frozen one."""
    flags = "--intervals", 180, 1440, "--warm-up-days", 3, "--int8", "--out", "out"
    workers = processes.workers(2, processes.serve(1), EXAMPLE / "replay.py", *flags)
    output = "".join(worker.finish() for worker in workers)
    auc = {name: float(value) for name, value in re.findall(r"(\S+): auc (\S+)", output)}
    assert auc["every-180-min"] > auc["frozen"] + 0.03, output
    assert auc["every-1440-min"] == auc["frozen"]
    assert auc["every-180-min-int8"] == pytest.approx(auc["every-180-min"], abs=0.001)
    assert (processes.folder / "out/auc.png").read_bytes().startswith(b"\x89PNG")


def test_the_service_refuses_what_is_no_batch_of_impressions(example, tmp_path):
    fleet.save_inference_model(tmp_path / "one", model=example("ranker").Ranker())
    web = example("service").make_app(tmp_path).test_client()
    good = {name: [1, 2] for name in example("impressions").INPUTS}
    assert len(web.post("/one/score", json=good).json["scores"]) == 2
    assert web.post("/two/score", json=good).status_code == 404
    for bad in ([], {}, *(good | {"tab": tab} for tab in ([1], ["1", 2], [-1, 2], [2**63, 0], 1))):
        assert web.post("/one/score", json=bad).status_code == 400


def test_logs_are_joined_in_time_order_and_a_bad_one_is_named(example, tmp_path):
    impressions = example("impressions")
    (tmp_path / "log_a.csv").write_text(f"\ufeff{HEADER}1,1,0,900,5,30,1\r\n")
    (tmp_path / "log_b.csv").write_text(f"{HEADER}2,1,0,900,5,20,0\n")
    assert impressions.read(tmp_path).user_id.tolist() == [2, 1]
    for text in ("", "user_id\n1\n", f"{HEADER}1,1,0,9:00,5,30,1\n", f"{HEADER}1,1,0,900,5,30,2\n"):
        (tmp_path / "log_b.csv").write_text(text)
        with pytest.raises(impressions.DataError, match=r"log_b\.csv"):
            impressions.read(tmp_path)
