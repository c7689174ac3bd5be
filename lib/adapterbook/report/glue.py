"""Computed values in prose."""

from typing import Any

_PREFIX = "application/papermill.record/"


def glue(key: str, value: Any) -> None:
    """Store a value unseen, for prose to quote as ``{glue:text}`key:.1f```.

    This writes what ``myst_nb.glue`` does, and needs only IPython.
    """
    from IPython.display import display

    if hasattr(value, "item"):  # a NumPy scalar would be stored as np.float64(...)
        value = value.item()
    metadata = {"scrapbook": {"name": key, "mime_prefix": _PREFIX}}
    # The book reads this as a literal if it can, so a bare 262,144 would print as a tuple.
    text = repr(value) if isinstance(value, str) else str(value)
    display({f"{_PREFIX}text/plain": text}, raw=True, metadata=metadata)
