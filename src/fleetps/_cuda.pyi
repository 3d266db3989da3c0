"""The CUDA kernels, over device addresses. `csrc/cuda/` holds the contracts."""

from fleetps._native import Draws

def scratch_bytes(draws: Draws, racing: bool, /) -> int: ...
def multinomial(
    draws: Draws, seed: int, scratch: int, failure: int, keeps_earlier: bool, out: int, stream: int,
    /,
) -> None: ...  # fmt: skip
def start_race(draws: Draws, seed: int, keys: int, stream: int, /) -> None: ...
def finish_race(
    draws: Draws, best: int, scratch: int, failure: int, keeps_earlier: bool, out: int, stream: int,
    /,
) -> None: ...  # fmt: skip
