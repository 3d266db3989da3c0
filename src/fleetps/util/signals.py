"""Postpones Python's signal handlers while fleetps is in the middle of something.

Python runs a handler on the main thread, between any two bytecodes. Ctrl-C could then leave a
message half sent, and a SIGTERM handler that saves a checkpoint could find a step half applied.
The contexts at the end of this file say which handlers may run, and they nest.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow enum conversions.
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_Handler = Callable[[int, FrameType | None], Any]

_MAIN = threading.main_thread().ident  # It is read once, since a handler may run in that property.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"
_NUMBERS = [getattr(_signal, name) for name in _NAMES]
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # It has room for a `struct sigaction` on any system.

_scopes: "list[_Scope]" = []  # The contexts that the main thread is in, with the innermost last.
_replaced: list[tuple[int, _Handler, _Handler]] = []  # A signal, its handler, and our stand-in.
_pending: dict[int, tuple[_Handler, FrameType | None]] = {}
# A handler runs in this context, which undoes what the interrupted call has switched off in torch.
around_handler: Callable[[], Any] = contextlib.nullcontext


class _Scope:
    def __enter__(self) -> None:
        if threading.get_ident() == _MAIN:
            if not _scopes:
                _intercept()
            _scopes.append(self)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == _MAIN:
            _scopes.pop()
            if not _scopes:
                _restore()
            if _pending:
                deliver(in_wait=False)


def deliver(*, in_wait: bool = True, is_stalled: bool = False) -> None:
    """Runs the postponed handlers that may run now. A wait calls this wherever it can give up.

    While a server `is_stalled`, an operation might not end for minutes, so every handler runs.
    """
    if not _pending or threading.get_ident() != _MAIN or uninterruptible in _scopes:
        return
    for number, (handler, frame) in list(_pending.items()):
        may_run = _may_run(handler, in_wait)
        if (may_run or is_stalled) and number in _pending:
            del _pending[number]
            scope = interruptible if may_run else _intruding
            with scope if _scopes else contextlib.nullcontext(), around_handler():
                handler(number, frame)


def is_intruding() -> bool:
    """Whether the caller is a handler that runs inside a stalled operation."""
    return _intruding in _scopes and threading.get_ident() == _MAIN


def _may_run(handler: _Handler, in_wait: bool) -> bool:
    only_raises = handler is _signal.default_int_handler
    for scope in reversed(_scopes):
        if scope in (interruptible, _intruding):
            break
        if (scope is critical and not in_wait) or (scope is operation and not only_raises):
            return False
    return True


def _postpone(handler: _Handler, number: int, frame: FrameType | None) -> None:
    _pending[number] = handler, frame
    code = frame.f_code if frame else _postpone.__code__
    # An exception in the middle of entering or leaving a context would leave that context open.
    if code.co_filename != __file__ and code.co_name not in ("__enter__", "__exit__"):
        deliver(in_wait=False)


def _intercept() -> None:
    for number in _NUMBERS:
        if callable(handler := _signal.getsignal(number)):
            _replaced.append((number, handler, stand_in := functools.partial(_postpone, handler)))
            _set_handler(number, handler, stand_in)


def _restore() -> None:
    while _replaced:
        number, handler, stand_in = _replaced.pop()
        if _signal.getsignal(number) is stand_in:  # The script may have set another meanwhile.
            _set_handler(number, handler, handler)


def _set_handler(number: int, original: _Handler, handler: _Handler) -> None:
    """Sets Python's handler, and keeps what the system calls first, such as `faulthandler`."""
    if original is _signal.default_int_handler:  # Every script has it, so it gets the fast path.
        _signal.signal(number, handler)
        return
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


# The script's own handlers, which may call fleetps, wait until the operation ends. Ctrl-C does not.
operation = _Scope()
# No handler runs, except where a wait calls `deliver`.
critical = _Scope()
# No handler runs, not even in a wait.
uninterruptible = _Scope()
# Every handler runs, because the operation around this point can take another call of fleetps.
interruptible = _Scope()
_intruding = _Scope()
