"""``python -m adapterbook``, and the ``adapterbook`` command."""

import sys
from importlib.util import find_spec

from adapterbook.exits import without_tracebacks

#: Modules that only the ``book`` extra installs.
EXTRA = ("typer", "pydantic", "papermill", "jupyter_book", "datasets", "matplotlib", "submitit")


def main() -> None:
    """Run the command line, or say how to install what it needs."""
    without_tracebacks()
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        print(
            f"The adapterbook command needs the `book` extra (missing: {', '.join(missing)}).\n"
            'In a checkout, run: pip install ".[book]"\n'
            "Elsewhere, add [book] after the name of the wheel or package that you installed.",
            file=sys.stderr,
        )
        sys.exit(2)
    from adapterbook import cli

    cli.main()


if __name__ == "__main__":
    main()
