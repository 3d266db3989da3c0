"""Lets a worker's lookups run before the push that it has just sent and does not wait for.

A worker that does not prefetch asks for its next rows right after a push, and would wait until the
push is applied. So such a push says how many lookups it expects, and is delayed for a moment. It is
then applied while the worker computes, and the rows are as old as prefetched ones would be.

The rules are in csrc/dataplane/bypass.h, so that the dispatcher and the data plane share them.
"""

from fleetps import _native
from fleetps.protocol.messages import Lookup, Step

PATIENCE_S = 0.005  # A push is delayed this long for each lookup that it expects.


def make_bypass(is_on: bool) -> _native.ReadBypass:
    return _native.ReadBypass(is_on, PATIENCE_S)


def describe(request: object) -> tuple[int, bool, str]:
    """Gives a request as `ReadBypass.delays` takes it."""
    if type(request) is Step:
        return request.lookups, False, request.stamp.optimizer
    return 0, may_bypass(request), ""


def may_bypass(request: object) -> bool:
    return type(request) is Lookup and request.may_bypass
