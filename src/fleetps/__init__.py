"""Fleet-style asynchronous parameter-server training for PyTorch.

from fleetps import fleet

optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
for batch in loader:
    optimizer.minimize(loss_of(model, batch))
fleet.stop_worker()
"""

import importlib
from typing import TYPE_CHECKING

from fleetps.errors import (
    ConfigurationError,
    FleetError,
    ModelMismatchError,
    NonFiniteGradientError,
    ServerUnavailableError,
)

__version__ = "0.1.0"
__all__ = [
    "ConfigurationError",
    "FleetError",
    "ModelMismatchError",
    "NonFiniteGradientError",
    "ServerUnavailableError",
    "SparseEmbedding",
    "SparseEmbeddingBag",
    "fleet",
]

if TYPE_CHECKING:
    from fleetps import fleet
    from fleetps.worker.embedding import SparseEmbedding, SparseEmbeddingBag
else:
    # Names that need torch load on first use, so that a server starts without it.
    def __getattr__(name: str) -> object:
        if name == "fleet":
            return importlib.import_module("fleetps.fleet")
        if name in ("SparseEmbedding", "SparseEmbeddingBag"):
            return getattr(importlib.import_module("fleetps.worker.embedding"), name)
        raise AttributeError(f"module 'fleetps' has no attribute {name!r}")
