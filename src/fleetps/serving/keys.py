"""A model's weights by the keys that an export has."""

from torch import Tensor, nn, strided

from fleetps.embedding.named import table_modules
from fleetps.errors import CheckpointError


def weights_of(model: nn.Module) -> dict[str, tuple[str, Tensor]]:
    """Each weight comes with its `state_dict` key. A compiled model counts as the plain one."""
    placeholders, weights = {id(module.placeholder) for module in table_modules(model)}, {}
    for key, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or value.layout is not strided:
            raise CheckpointError(
                f"the model's state_dict has {key!r}, which is no dense tensor, and an exported "
                "model holds nothing else. Make it a dense tensor, or leave it out."
            )
        if id(value) not in placeholders:
            weights[key.replace("_orig_mod.", "")] = key, value
    return weights
