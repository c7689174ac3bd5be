"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ResultsDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Your records, weights and notebooks. [default: _runs]"),
]
Scale = Annotated[str | None, typer.Option(metavar="S", help="smoke, cpu or paper.")]
Workers = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="Runs at a time; 0 trains without workers. [default: one a GPU, or one a core]",
    ),
]
