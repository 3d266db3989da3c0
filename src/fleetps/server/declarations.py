"""What workers have said that their optimizers hold, and who sets the initial values."""

from dataclasses import dataclass
from itertools import zip_longest

from fleetps.errors import ModelMismatchError
from fleetps.wire.codec import Message


@dataclass
class Declaration:
    # For each parameter: its place, what it is, and its name. Names are labels, and may differ.
    entries: list[list[str]]
    worker: int
    initializer: int | None = None
    ready: bool = False

    def check(self, request: Message) -> None:
        """Raises at the first parameter that `request` describes differently."""
        for mine, held in zip_longest(request["entries"], self.entries):
            if mine is None or held is None or mine[:2] != held[:2]:
                raise ModelMismatchError(
                    f"the workers' models differ in {request['key']}.\n"
                    f"  worker {request['worker']} has {_describe(mine)}\n"
                    f"  the servers have {_describe(held)}, as worker {self.worker} declared it\n"
                    "Build the same model and optimizers, in the same order, on every worker. If "
                    "the servers hold an earlier job's model, restart them."
                )


def _describe(entry: list[str] | None) -> str:
    if entry is None:
        return "no further parameter"
    place, what, label = entry
    return f"{place}: {what}" if label == place else f"{label} at {place}: {what}"
