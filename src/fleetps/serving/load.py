"""Puts an exported model's weights into a module."""

import os
from pathlib import Path
from typing import TypeVar

import safetensors
from torch import Tensor, nn
from torch.utils import swap_tensors

from fleetps.embedding.named import table_modules
from fleetps.errors import CheckpointError, CheckpointMismatchError, ConfigurationError
from fleetps.formats.export import EXPORT, WEIGHTS, ExportManifest, TableFile
from fleetps.formats.folder import check_files, damaged, data_folder, os_error
from fleetps.formats.matching import Unmatched
from fleetps.serving import local_copy
from fleetps.serving.keys import weights_of
from fleetps.serving.mapped_table import MappedTable
from fleetps.util import tensor_files
from fleetps.util.locations import Location, locate

_Model = TypeVar("_Model", bound=nn.Module)

_TRIES = 10


def load_inference_model(
    model: _Model, dirname: str | os.PathLike[str], *, verify: bool = True
) -> _Model:
    """Fills `model` from what `fleet.save_inference_model` wrote, and returns it in `eval()` mode.

        model = fleetps.load_inference_model(Net(), "exported")
        with torch.inference_mode():
            scores = model(batch)

    It needs no job and no server. Rows are memory-mapped, and an unknown id reads as zeros. It goes
    by `state_dict` keys and table names, and changes nothing unless all of them match.
    `verify=False` checks the files' sizes alone, and so reads none of them through. The files
    of a URL are first copied to this machine.
    """
    if not isinstance(model, nn.Module):
        raise ConfigurationError(
            f"model is a {type(model).__name__}. Pass a module, then a folder."
        )
    folder = folder.absolute() if isinstance(folder := locate(dirname), Path) else folder
    modules, own = table_modules(model), weights_of(model)
    weights, files = _open_latest(folder, verify)
    targets = {key: tensor for key, (_, tensor) in own.items()}
    mine = _shapes(targets, {module.name: module.embedding_dim for module in modules})
    _compare(folder, mine, _shapes(weights, {n: file.values.shape[1] for n, file in files.items()}))
    saved = set(map(id, targets.values()))
    for name, buffer in model.named_buffers():
        if buffer.is_meta and id(buffer) not in saved:
            raise ConfigurationError(
                f"the buffer {name!r} is on the meta device, and is not in the state_dict, so "
                "nothing would give it values. Build the model on a real device."
            )
    for key, target in targets.items():
        _map(target, weights[key])
    model.load_state_dict({own[key][0]: values for key, values in weights.items()}, strict=False)
    for module in modules:
        module._use(MappedTable(module._table.key, files[module.name], module.placeholder))
    return model.eval()


def _map(target: Tensor, saved: Tensor) -> None:
    """Has a tensor on the host, or on no device yet, use the file's memory. Ties stay."""
    if target.is_meta:
        values = saved.detach().to(target.dtype)
        is_parameter = isinstance(target, nn.Parameter)
        swap_tensors(target, nn.Parameter(values, target.requires_grad) if is_parameter else values)
    elif not nn.parameter.is_lazy(target) and target.is_cpu and target.dtype == saved.dtype:
        target.data = saved


def _open_latest(folder: Location, verify: bool) -> tuple[dict[str, Tensor], dict[str, TableFile]]:
    """A trainer may export again meanwhile, which removes the files of the last export."""
    for _ in range(_TRIES):
        saved = EXPORT.read(folder)
        try:
            return _open(folder, saved, verify)
        except CheckpointError:
            if EXPORT.read(folder).id == saved.id:
                raise
    raise CheckpointError(
        f"{folder} was replaced {_TRIES} times while it was read. Export less often."
    )


def _open(
    folder: Location, saved: ExportManifest, verify: bool
) -> tuple[dict[str, Tensor], dict[str, TableFile]]:
    try:
        if isinstance(folder, Path):
            check_files(folder, saved.id, saved.files, verify)
            data = data_folder(folder, saved.id)
        else:
            data = local_copy.fetch(folder, saved, verify)
        weights = tensor_files.from_file(data / WEIGHTS)
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise damaged(data / WEIGHTS, f"cannot be read as safetensors ({error})") from None
    except OSError as error:
        raise os_error(error) from None
    tables = saved.tables.items()
    return weights, {name: TableFile(data / t.file, t.rows, t.dim) for name, t in tables}


def _shapes(tensors: dict[str, Tensor], dims: dict[str, int]) -> dict[str, str]:
    """A lazy module's parameter has no shape yet, and takes any."""
    shapes = {
        key: "" if nn.parameter.is_lazy(tensor) else str(list(tensor.shape))
        for key, tensor in tensors.items()
    }
    return shapes | {f"table {name!r}": f"rows of {dim}" for name, dim in dims.items()}


def _compare(folder: Location, mine: dict[str, str], saved: dict[str, str]) -> None:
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
