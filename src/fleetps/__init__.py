"""Fleet-style asynchronous parameter-server training for PyTorch.

from fleetps import fleet

optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
for batch in loader:
    optimizer.minimize(loss_of(model, batch))
fleet.stop_worker()
"""

import atexit
import importlib
import sys
from typing import TYPE_CHECKING

from fleetps.errors import (
    CheckpointError,
    ConfigurationError,
    FleetError,
    InvalidDistributionError,
    ModelMismatchError,
    NonFiniteGradientError,
    ServerUnavailableError,
    TableFullError,
)

__version__ = "0.1.0"
__all__ = [
    "Bags",
    "Categorical",
    "CheckpointError",
    "ConfigurationError",
    "CountFilterEntry",
    "DeferredCheck",
    "DenseSlot",
    "FleetError",
    "InvalidDistributionError",
    "LiveModel",
    "ModelMismatchError",
    "NonFiniteGradientError",
    "ProbabilityEntry",
    "RowsAsInputs",
    "ServerUnavailableError",
    "SlotDataset",
    "SparseEmbedding",
    "SparseEmbeddingBag",
    "SparseSlot",
    "TableFullError",
    "WeightedBags",
    "fleet",
    "hash_ids",
    "load_inference_model",
    "multinomial",
    "optim",
    "trace_nonfinite",
]

# Exit hooks run in reverse order. The script's come first and may save, then the worker leaves, and
# only then does the hook that this import registers end pyzmq's zero-copy sends.
importlib.import_module("zmq.utils.garbage")


@atexit.register
def _leave_job() -> None:
    if job := sys.modules.get("fleetps.training.job"):
        job.at_exit()


# Names that need torch load on first use, so that a server starts without it.
_HOMES = {
    "Bags": "data.slots",
    "WeightedBags": "data.slots",
    "Categorical": "categorical",
    "CountFilterEntry": "entries",
    "ProbabilityEntry": "entries",
    "load_inference_model": "serving.load",
    "LiveModel": "serving.live",
    "RowsAsInputs": "serving.programs",
    "DeferredCheck": "sampling",
    "DenseSlot": "data.slots",
    "SlotDataset": "data.dataset",
    "SparseEmbedding": "worker.embedding",
    "SparseEmbeddingBag": "worker.embedding",
    "SparseSlot": "data.slots",
    "hash_ids": "data.hashing",
    "multinomial": "sampling",
    "trace_nonfinite": "trace",
}

if TYPE_CHECKING:
    from fleetps import fleet, optim
    from fleetps.categorical import Categorical
    from fleetps.data.dataset import SlotDataset
    from fleetps.data.hashing import hash_ids
    from fleetps.data.slots import Bags, DenseSlot, SparseSlot, WeightedBags
    from fleetps.entries import CountFilterEntry, ProbabilityEntry
    from fleetps.modules import SparseEmbedding, SparseEmbeddingBag
    from fleetps.sampling import DeferredCheck, multinomial
    from fleetps.serving.live import LiveModel
    from fleetps.serving.load import load_inference_model
    from fleetps.serving.programs import RowsAsInputs
    from fleetps.trace import trace_nonfinite
else:

    def __getattr__(name: str) -> object:
        if name in ("fleet", "optim"):
            return importlib.import_module(f"fleetps.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'fleetps' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"fleetps.{_HOMES[name]}"), name)
        return globals()[name]
