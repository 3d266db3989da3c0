"""Follows and steers a job of `jobs/resuming.py`."""

import json

from support import JOBS, wait_until

SCRIPT = JOBS / "resuming.py"


class Resuming:
    def __init__(self, processes):
        self._processes = processes

    def notes(self, event):
        path = self._processes.folder / "notes"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if note["event"] == event]

    def wait_for(self, event, count):
        """Waits until there are so many such notes, and returns them."""
        try:
            wait_until(lambda: len(self.notes(event)) >= count, f"{count} notes of {event!r}")
        except AssertionError as error:
            outputs = (process.output[-4000:] for process in self._processes.started)
            raise AssertionError("\n".join([str(error), *outputs])) from None
        return self.notes(event)

    def tell(self, order):
        (self._processes.folder / order).touch()

    def save(self):
        """Returns the least and the most that the checkpoint can hold."""
        self.tell("save")
        (after,), (before,) = self.wait_for("saved", 1), self.notes("saves")
        return before["least"], after["most"]
