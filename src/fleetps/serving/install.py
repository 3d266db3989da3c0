"""Puts what was read of an export into a module."""

import contextlib
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils import swap_tensors

from fleetps.embedding.named import TableModule, table_modules
from fleetps.errors import CheckpointMismatchError, ConfigurationError
from fleetps.formats.matching import Unmatched
from fleetps.serving.keys import weights_of
from fleetps.serving.mapped_table import MappedRows, MappedTable
from fleetps.serving.versions import Update, Version
from fleetps.util.locations import Location
from fleetps.util.torch_compat import version_of


def prepare(model: nn.Module, folder: Location, update: Update) -> Callable[[], None]:
    """Does all that may fail or take long, and changes nothing.

    The function that it returns makes the change. No call of the model may run meanwhile.
    """
    own, modules = weights_of(model), table_modules(model)
    targets = {key: tensor for key, (_, tensor) in own.items()}
    if update.is_base:
        _compare(folder, targets, modules, update.version)
        _require_values(model, targets)
    # Load hooks expect every key. A tensor that is loaded into itself is not copied.
    state = {name: update.weights.get(key, tensor) for key, (name, tensor) in own.items()}
    is_inference = any(map(_needs_inference_mode, targets.values()))
    mode = torch.inference_mode if is_inference else contextlib.nullcontext
    rows = [
        (targets[key].data, ids.to(targets[key].device), values.to(targets[key]))
        for key, ids, values in update.rows
    ]
    with mode():
        for weight, ids, _ in rows:  # This changes no value, but it brings a file's pages in.
            weight.index_copy_(0, ids, weight.index_select(0, ids))
    gpus = {tensor.device for tensor in targets.values() if tensor.is_cuda}

    def install() -> None:
        for gpu in gpus:  # Calls that have returned may still have kernels on other streams.
            torch.cuda.synchronize(gpu)
        with mode():
            for key, values in update.weights.items():
                _map(targets[key], values)
            for weight, ids, values in rows:
                weight.index_copy_(0, ids, values)
            _use_tables(modules, update.version)
            model.load_state_dict(state, strict=False)  # It is last, since its hooks read the rest.
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    return install


def _needs_inference_mode(tensor: Tensor) -> bool:
    """One that was made in that mode never counts its versions, whatever memory it is given."""
    if nn.parameter.is_lazy(tensor):
        return False
    try:
        version_of(tensor)
    except RuntimeError:
        return True
    return tensor.is_inference()


def _use_tables(modules: list[TableModule], version: Version) -> None:
    """A table that is served already stays, with its counts, and gets the new rows."""
    made: dict[int, MappedTable] = {}
    for module in modules:
        rows, held = version.tables[module.name], module._table
        if not isinstance(held.source, MappedRows):
            if id(held) not in made:
                paddings = {each._padding for each in modules if each.name == module.name}
                ids = tuple(padding for padding in paddings if padding is not None)
                made[id(held)] = MappedTable(held.key, rows, module.placeholder, ids)
            module._use(made[id(held)])
        cast(MappedRows, module._table.source).rows = rows


def _map(target: Tensor, saved: Tensor) -> None:
    """Has a tensor on the host, or on no device yet, use the file's memory. Ties stay."""
    if target.is_meta:
        values = saved.detach().to(target.dtype)
        is_parameter = isinstance(target, nn.Parameter)
        swap_tensors(target, nn.Parameter(values, target.requires_grad) if is_parameter else values)
    elif not nn.parameter.is_lazy(target) and target.is_cpu and target.dtype == saved.dtype:
        target.data = saved


def _require_values(model: nn.Module, targets: dict[str, Tensor]) -> None:
    saved = set(map(id, targets.values()))
    for name, buffer in model.named_buffers():
        if buffer.is_meta and id(buffer) not in saved:
            raise ConfigurationError(
                f"the buffer {name!r} is on the meta device, and is not in the state_dict, so "
                "nothing would give it values. Build the model on a real device."
            )


def _compare(
    folder: Location, targets: dict[str, Tensor], modules: list[TableModule], version: Version
) -> None:
    """A lazy module's parameter has no shape yet, and takes any."""
    mine = {
        key: "" if nn.parameter.is_lazy(tensor) else str(list(tensor.shape))
        for key, tensor in targets.items()
    }
    mine |= {f"table {module.name!r}": f"rows of {module.embedding_dim}" for module in modules}
    saved = {key: str(list(shape)) for key, shape in version.shapes.items()}
    saved |= {f"table {name!r}": f"rows of {t.dim}" for name, t in version.base.tables.items()}
    unmatched = Unmatched(
        [name for name in mine if name not in saved],
        [name for name in saved if name not in mine],
        [
            f"{name}: {shape} here, {saved[name]} in the checkpoint"
            for name, shape in mine.items()
            if shape not in ("", saved.get(name, shape))
        ],
    )
    if any(unmatched):
        raise CheckpointMismatchError(
            f"{folder} does not match the model. Nothing was loaded.\n{unmatched}\nBuild the model "
            "that was exported, with the same sizes and table names."
        )
