"""The commands that take a user's own data."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbook.cli.options import Scale, Workers

Source = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A CSV, TSV, JSON Lines, JSON or Parquet file, a folder of class folders of images, "
        "or a hub data set.",
    ),
]
Task = Annotated[
    str | None,
    typer.Option(
        metavar="KIND", help="text_classification, regression, image_classification or generation."
    ),
]
Text = Annotated[str | None, typer.Option(metavar="NAME", help="The texts, prompts or images.")]
Pair = Annotated[str | None, typer.Option(metavar="NAME", help="The second text of a pair.")]
Label = Annotated[str | None, typer.Option(metavar="NAME", help="The classes, numbers or answers.")]
TaskColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="Make a sequence: a task for each value here.")
]
Tasks = Annotated[
    int | None, typer.Option(metavar="N", help="Make a sequence: deal the classes into N tasks.")
]
HeaderRow = Annotated[
    int | None, typer.Option(metavar="N", help="The row that names the columns; 0 if none does.")
]
Decimal = Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark: . or ,")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Such as utf-8 or cp1252.")]


def _reading(context: typer.Context) -> dict[str, Any]:
    """Collect the flags that say how to read the data."""
    from adapterbook.data.user import Options

    names = {field.name for field in fields(Options)}
    return {name: value for name, value in context.params.items() if name in names}


def inspect(
    context: typer.Context,
    data: Source,
    task: Task = None,
    text_column: Text = None,
    pair_column: Pair = None,
    label_column: Label = None,
    task_column: TaskColumn = None,
    tasks: Tasks = None,
    header_row: HeaderRow = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
) -> None:
    """Show how your data is read, as JSON. Whatever no flag names is inferred."""
    from adapterbook.data import user

    summary = user.inspect(data, user.Options(**_reading(context)))
    try:
        print(json.dumps(summary, indent=2, ensure_ascii=False))
    except UnicodeEncodeError:
        print(json.dumps(summary, indent=2))


def compare(
    context: typer.Context,
    data: Source,
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help="A hub model or a folder. [default: small, by task]"),
    ] = None,
    scale: Scale = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write. [default: compare-NAME-HASH]"),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="Fit steps, trials and seeds to this time.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Of coto, lift, adamss; in a sequence, of sd_lora, pfd, class_means. "
            "LoRA and the frozen model are always in. [default: all]",
        ),
    ] = None,
    workers: Workers = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or mps. [default: cuda, if present]")
    ] = None,
    task: Task = None,
    text_column: Text = None,
    pair_column: Pair = None,
    label_column: Label = None,
    task_column: TaskColumn = None,
    tasks: Tasks = None,
    header_row: HeaderRow = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
) -> None:
    """Compare the methods on your data, and write a report, a table and the best adapter.

    Run the same command again to go on after an interruption. Exits with 1 if no method finished.
    """
    from adapterbook.compare import compare

    result = compare(
        data,
        model=model,
        scale=scale,
        out=out,
        minutes=minutes,
        methods=",".join(methods) if methods else None,
        workers=workers,
        device=device,
        say=_say,
        **_reading(context),
    )
    brief = result.table().iloc[:, :3].to_string()
    _say(f"\nScores: {result.metric}\n{brief}\n")
    for line in (*result.cautions(), "", result.advice.headline, *result.advice.reasons, ""):
        _say(line)
    _say(f"Report: {result.folder / 'report.html'}")
    if not result.has_adapter:
        raise typer.Exit(1)
    _say(f"Adapter: {result.folder / 'adapter'}, which {result.folder / 'load.py'} loads")


def _say(line: str) -> None:
    try:
        print(line, flush=True)
    except UnicodeEncodeError:  # a label that the terminal's encoding lacks
        print(line.encode("ascii", "backslashreplace").decode(), flush=True)
