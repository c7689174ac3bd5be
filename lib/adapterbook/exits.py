"""How a program ends on bad input, a faulty disk or Ctrl-C: with a line, and no traceback."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from types import TracebackType

from adapterbook.errors import InputError

_CLEANUP_SECONDS = 10


def without_tracebacks() -> None:
    """Make this program end plainly. An interactive session is left as it is."""
    if hasattr(sys, "ps1") or "IPython" in sys.modules:
        return
    sys.excepthook = _report
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, InputError | OSError):
        print(f"Error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def _interrupt(*_: object) -> None:
    """Unwind in silence, and exit with 130.

    A library may log the interrupt, turn it into another error or swallow it. So nothing more is
    printed, and the program ends after a while in any case. Every file is written whole.
    """
    signal.signal(signal.SIGINT, lambda *_: _leave())
    with suppress(OSError):
        os.write(2, b"\nInterrupted.\n")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    atexit.register(_leave)
    timer = threading.Timer(_CLEANUP_SECONDS, _leave)
    timer.daemon = True
    timer.start()
    raise KeyboardInterrupt


def _leave() -> None:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(130)
