"""Answers over HTTP from live models: one for each export under a folder.

python examples/online/service.py trained_models/online --port 8000
"""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

import flask
import torch
from impressions import INPUTS
from ranker import Ranker, encode
from werkzeug.serving import make_server

import fleetps

MAX_REQUEST_BYTES = 16 << 20


def make_app(folder: Path) -> flask.Flask:
    exports = [manifest.parent for manifest in sorted(folder.glob("*/manifest.json"))]
    if not exports:
        raise fleetps.CheckpointError(f"{folder} holds no export. Run replay.py first.")
    models = {export.name: fleetps.LiveModel(Ranker(), export) for export in exports}
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES

    @app.post("/<name>/score")
    def score(name: str) -> dict[str, Any]:
        live, columns = models.get(name) or flask.abort(404), flask.request.get_json()
        if not is_valid(columns):
            flask.abort(400, f"Send equally long lists of whole numbers for {', '.join(INPUTS)}.")
        with torch.inference_mode():
            return {"scores": live(encode(columns)).sigmoid().tolist()}

    @app.post("/<name>/refresh")
    def refresh(name: str) -> dict[str, Any]:
        """Each model polls by itself. A replay is faster than real time, and so cannot wait."""
        live = models.get(name) or flask.abort(404)
        live.refresh()
        return {"version": live.version}

    return app


def is_valid(columns: object) -> bool:
    lists = [columns.get(name) for name in INPUTS] if isinstance(columns, dict) else [None]
    if not all(isinstance(each, list) and 0 < len(each) == len(lists[0]) for each in lists):
        return False
    return all(type(value) is int and 0 <= value < 2**63 for each in lists for value in each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the --out of replay.py")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    args = parser.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # It would log every request.
    server = make_server("127.0.0.1", args.port, make_app(args.folder), threaded=True)
    print(f"serving on http://127.0.0.1:{server.port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    try:
        main()
    except fleetps.FleetError as error:
        sys.exit(f"error: {error}")
