"""What a checkpoint takes from a worker: its models' buffers, and optimizer state that is its own.

A parameter that is in no optimizer counts as a buffer. Each of the two travels, and is stored, as
the bytes of one safetensors file.
"""

import json
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fleetps.embedding.stock import StockTable
from fleetps.errors import CheckpointError
from fleetps.formats.matching import Unmatched
from fleetps.protocol.messages import WorkerState
from fleetps.protocol.specs import Bytes
from fleetps.training import discovery, named_tables
from fleetps.training.plan import Plan, PlannedParameter
from fleetps.util import tensor_files
from fleetps.util.torch_compat import persistent_buffers

log = logging.getLogger(__name__)

BUFFERS, STATE = "buffers", "optimizer state"  # Checkpoints name the two files so.


def dump(plans: list[Plan]) -> WorkerState:
    tensors: dict[str, Tensor] = {}
    tree = {
        entry.spec.place: _flatten(_state_of(plan, entry), tensors, entry)
        for plan in plans
        for entry in plan.entries
        if entry.spec.local
    }
    if tree:
        tensors["tree"] = torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)
    files = {BUFFERS: dict(_buffers(plans)), STATE: tensors}
    return {key: _to_bytes(content) for key, content in files.items() if content}


def warn_of_unsaved_buffers(plans: list[Plan]) -> None:
    saved = {id(buffer) for _, buffer in _buffers(plans)}
    for module in (module for plan in plans for module in plan.modules):
        if unsaved := [name for name, b in persistent_buffers(module) if id(b) not in saved]:
            log.warning(
                "the checkpoint leaves out buffers, such as %r of a %s. Pass the model to "
                "fleet.distributed_model() to have them saved.", unsaved[0], type(module).__name__,
            )  # fmt: skip
            return


def compare_buffers(plans: list[Plan], files: WorkerState, unmatched: Unmatched) -> None:
    saved, mine = _from_bytes(files, BUFFERS), dict(_buffers(plans))
    unmatched.missing.extend(name for name in mine if name not in saved)
    unmatched.unexpected.extend(name for name in saved if name not in mine)
    unmatched.mismatched.extend(
        f"{name}: {list(mine[name].shape)} here, {list(old.shape)} in the checkpoint"
        for name, old in saved.items()
        if name in mine and mine[name].shape != old.shape
    )


def set_buffers(plans: list[Plan], files: WorkerState, only_new_models: bool) -> None:
    """Sets the buffers that fit. Nobody has compared those of new models, so there it warns."""
    saved = _from_bytes(files, BUFFERS)
    for name, buffer in _buffers(plans, only_new_models):
        if name in saved and saved[name].shape == buffer.shape:
            _set(buffer, saved[name])
        elif saved and only_new_models and not isinstance(buffer, nn.Parameter):
            log.warning("buffer %s is not in the servers' checkpoint, and keeps its value.", name)
    discovery.models.update(dict.fromkeys(discovery.models, True))


def set_optimizer_state(plan: Plan, files: WorkerState, places: dict[str, str] | None) -> None:
    """`places` maps each parameter's place to its saved place. None means that none has moved."""
    tensors = _from_bytes(files, STATE)
    tree = json.loads(tensors["tree"].numpy().tobytes()) if tensors else {}
    groups = {id(p): group for group in plan.optimizer.param_groups for p in group["params"]}
    for spec, parameter, table in plan.entries:
        place = spec.place if places is None else places.get(spec.place)
        if not (spec.local and place in tree):
            continue
        state = _unflatten(tree[place], tensors, parameter)
        if isinstance(table, StockTable):
            for column, values in enumerate(state["columns"], 1):
                table.upload(column, values)
            table.source.set_steps(state["steps"])
        else:
            _place_step(state, groups[id(parameter)], parameter)
            plan.optimizer.state[parameter] = state


def _set(buffer: Tensor, saved: Tensor) -> None:
    if buffer.layout is torch.strided:
        buffer.data.copy_(saved.to_dense())
        return
    is_blocked = buffer.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = buffer.values().shape[1:3] if is_blocked else None
    entries = saved.to(buffer.device, buffer.dtype).to_sparse(
        layout=buffer.layout, blocksize=blocks
    )
    with torch.no_grad():  # The `.data` of a sparse tensor is a copy.
        (buffer if buffer.is_sparse else buffer.resize_as_sparse_(entries)).copy_(entries)


def _place_step(state: dict[str, Any], group: dict[str, Any], parameter: Tensor) -> None:
    """Moves the step count to where this group needs it. The group that saved it may differ."""
    if not isinstance(step := state.get("step"), Tensor):
        return
    if group.get("fused") or group.get("capturable"):
        state["step"] = step.to(parameter.device, torch.float32)
    elif "fused" in group or "capturable" in group:
        state["step"] = step.cpu()


def _state_of(plan: Plan, entry: PlannedParameter) -> Any:
    if not isinstance(table := entry.table, StockTable):
        return plan.optimizer.state.get(entry.parameter, {})
    names = plan.rule.state_names(plan.optimizer.param_groups[plan.tables[table]])
    width = plan.rule.state_width(table.dim)
    columns = [table.read_column(column, "cpu")[:, :width] for column in range(1, 1 + len(names))]
    return {"columns": columns, "steps": table.source.steps()}


def _flatten(value: Any, tensors: dict[str, Tensor], entry: PlannedParameter) -> Any:
    """`value` for JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.to_dense()
        return {"tensor": name, "stays_on_cpu": value.is_cpu and not value.dim()}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"map": {key: _flatten(item, tensors, entry) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_flatten(item, tensors, entry) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise CheckpointError(
        f"the optimizer keeps a {type(value).__name__} for {entry.spec.place}, and a "
        "checkpoint holds only tensors, numbers, text, lists and maps. Nothing was saved. Keep its "
        "state in those types."
    )


def _unflatten(value: Any, tensors: dict[str, Tensor], parameter: Tensor) -> Any:
    if isinstance(value, list):
        return [_unflatten(item, tensors, parameter) for item in value]
    if not isinstance(value, dict):
        return value
    if "map" in value:
        return {key: _unflatten(item, tensors, parameter) for key, item in value["map"].items()}
    device = "cpu" if value["stays_on_cpu"] else parameter.device
    with torch.inference_mode(False):  # The optimizer could not update an inference tensor.
        return tensors[value["tensor"]].to(device, copy=True)


def _buffers(plans: list[Plan], only_new_models: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields each with its `state_dict` key. A later model's keys begin with its number."""
    seen = {id(parameter) for plan in plans for parameter in plan.parameters()}
    seen |= named_tables.by_placeholder().keys()
    for number, (model, has_had) in enumerate(list(discovery.models.items())):
        if only_new_models and has_had:
            continue
        for path, module in model.named_modules():
            prefix = (f"{number}:" if number else "") + (f"{path}." if path else "")
            yield from ((prefix + name, buffer) for name, buffer in persistent_buffers(module))
            for name, parameter in module.named_parameters(recurse=False):
                if id(parameter) not in seen and not nn.parameter.is_lazy(parameter):
                    seen.add(id(parameter))
                    yield prefix + name, parameter


def _to_bytes(tensors: dict[str, Tensor]) -> Bytes:
    return np.frombuffer(tensor_files.to_bytes(tensors), np.uint8)


def _from_bytes(files: WorkerState, key: str) -> dict[str, Tensor]:
    return tensor_files.from_bytes(files[key].tobytes()) if key in files else {}
