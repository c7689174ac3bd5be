"""Data to demonstrate on, which needs no network."""

from pathlib import Path

from adapterbook.data import builtin

#: The demonstration's plan is made for about so many minutes on two cores.
MINUTES = 2.5
_EACH = 40  # images of a digit


def write_digits(folder: Path) -> Path:
    """Write some of scikit-learn's handwritten digits as class folders, and return their root."""
    root = folder / "digits"
    for row in builtin.digits().with_format("arrow")[:].to_pylist():
        (own := root / str(row["label"])).mkdir(parents=True, exist_ok=True)
        if (count := len(list(own.iterdir()))) < _EACH:
            (own / f"{count:02}.bmp").write_bytes(row["image"]["bytes"])
    return root
