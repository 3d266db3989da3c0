"""One worker of a job that trains a library's model: `job.py NAME STRATEGY_AS_JSON`."""

import json
import sys
from pathlib import Path

from runs import Run

from fleetps import fleet

fleet.init()
run = Run(json.loads(sys.argv[2])).train(sys.argv[1])
Path(f"result{fleet.worker_index()}.json").write_text(json.dumps(run.metrics))
fleet.stop_worker()
