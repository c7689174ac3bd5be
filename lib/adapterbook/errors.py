"""Errors for input that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy, so it needs no traceback."""


class OtherRowsError(InputError):
    """A copy of a data set lacks rows that the book uses."""


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """Build the error for a name that is not among ``known``, suggesting the nearest one."""
    names = {str(option).lower(): str(option) for option in known}
    close = get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[close[0]]!r}?" if close else ""
    options = sorted(names.values())
    listed = ", ".join(options[:30]) + (", ..." if len(options) > 30 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed or '(none)'}.")
