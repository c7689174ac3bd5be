"""The command line. Each command imports what it needs, so that ``--help`` is instant."""

import json
import os
import runpy
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbook import __version__
from adapterbook.errors import InputError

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

Model = Annotated[
    str | None,
    typer.Option(metavar="M", help="A hub model or a folder. [default: small, by task]"),
]
Minutes = Annotated[
    float | None, typer.Option(metavar="N", help="Fit the work to this time. [default: 8]")
]
Device = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda or mps. [default: cuda, if present]")
]


def _register(files: list[Path] | None) -> None:
    for file in files or ():
        if not file.is_file():
            raise InputError(f"There is no file {file}. --register takes a Python file.")
        runpy.run_path(str(file))


Register = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        callback=_register,
        help="Run a Python file that registers your own methods.",
    ),
]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run, build and check an executable book on five fine-tuning methods."""


@app.command()
def run(
    chapters: Annotated[
        list[str] | None,
        typer.Argument(metavar="CHAPTER", help="Such as tour. With none, all are run."),
    ] = None,
    scale: Scale = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", "--parameter", metavar="NAME VALUE", help="Set a notebook parameter."),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Retrain runs on record.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the missing runs and their estimated cost.")
    ] = False,
    workers: Workers = None,
    processes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Processes (GPUs) that share each run.")
    ] = 1,
    slurm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="Train on Slurm, with a setting such as time=60 (minutes) or partition=gpu. "
            "Repeat it for each setting.",
        ),
    ] = None,
    results_dir: ResultsDir = None,
    publish: Annotated[
        bool, typer.Option("--publish", help="Write the notebooks and their records into the book.")
    ] = False,
) -> None:
    """Execute chapters, training the runs that are not on record."""
    from adapterbook.book.chapters import run_chapters
    from adapterbook.runs.machine import refuse_launcher
    from adapterbook.runs.parameters import Session, interpret

    refuse_launcher()
    if publish and dry_run:
        raise InputError("A dry run has nothing to publish. Leave out --publish or --dry-run.")
    parameters = {k: interpret(k, v) for k, v in _pairs(parameter, "-p NAME VALUE").items()}
    flags = {"scale": scale, "fresh": fresh, "results_dir": results_dir and str(results_dir)}
    parameters |= {name: value for name, value in flags.items() if value}
    settings = {k: interpret(k, v) for k, v in _pairs(slurm, "--slurm NAME=VALUE").items()}
    session = Session(workers=workers, processes=processes, slurm=settings or None, dry_run=dry_run)
    run_chapters(chapters or [], parameters, session, publish, say=typer.echo)


@app.command()
def build(results_dir: ResultsDir = None) -> None:
    """Build the HTML in _build/html, with your executed notebooks where there are any."""
    from adapterbook import book

    print(book.build(results_dir, say=partial(typer.echo, err=True)))


@app.command()
def claims(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    results_dir: ResultsDir = None,
) -> None:
    """List each claim, with the verdict that its notebook computed."""
    from adapterbook.book.verdicts import as_text, collect
    from adapterbook.runs.files import writing

    rows = collect(results_dir)
    with writing(Path("standard output")):
        print(json.dumps(rows, indent=2) if as_json else as_text(rows))


@app.command()
def verify(
    records: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RECORD", help="Keys or files. With none, they are picked at random."
        ),
    ] = None,
    sample: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Runs to retrain. [default: 2, or all that are named]"
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="POINTS",
            help="How far a score may differ, beside rounding noise. [default: 1, or one example]",
        ),
    ] = None,
    workers: Workers = None,
    results_dir: ResultsDir = None,
) -> None:
    """Retrain stored runs. Exits with 1 if any differs by more than rounding explains."""
    from adapterbook.book.verify import verify
    from adapterbook.runs.machine import refuse_launcher
    from adapterbook.runs.parameters import Session
    from adapterbook.runs.runner import describe
    from adapterbook.runs.store import Store

    refuse_launcher()
    names, session = records or [], Session(workers=workers)
    checks = verify(Store.open(results_dir), names, sample or len(names) or 2, tolerance, session)
    for check in checks:
        print(f"{'DIFFERS' if check.differences else 'matches'}  {describe(check.record.spec)}")
        if not check.record.spec.study:
            scores = ", ".join(f"{run.score:g}" for run in check.retrained)
            print(f"  scored {check.record.score:g} on record, and {scores} here")
        if check.strict:
            print("  this machine and code made it, so it must repeat unless you give --tolerance")
        if check.differences:
            print(*(f"  {line}" for line in (*check.differences, check.path)), sep="\n")
    if any(check.differences for check in checks):
        raise typer.Exit(1)


@app.command()
def unused(delete: Annotated[bool, typer.Option("--delete", help="Delete them.")] = False) -> None:
    """List the records in book/results that no published notebook uses."""
    from adapterbook import book
    from adapterbook.runs.places import book_root

    for path in book.unused(book_root()):
        print(path)
        if delete:
            path.unlink()


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the book into a folder, to run it with no checkout. No file is overwritten."""
    from adapterbook import book

    written, kept = book.init(folder)
    left = f", and left {len(kept)} that were there already" if kept else ""
    print(f"Copied {len(written)} files to {folder}{left}.")
    print("In that folder, run `adapterbook run tour` and then `adapterbook build`.")


@app.command()
def compare(
    context: typer.Context,
    data: Source,
    model: Model = None,
    scale: Scale = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write. [default: compare-NAME-HASH]"),
    ] = None,
    minutes: Minutes = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Any registered methods. LoRA and the floors are always in. "
            "[default: coto, lift, adamss; in a sequence, sd_lora, pfd, class_means]",
        ),
    ] = None,
    register: Register = None,
    workers: Workers = None,
    device: Device = None,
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
    _say(f"Model: {result.folder / result.place}, which {result.folder / 'load.py'} loads")
    _say(f"To apply it: adapterbook predict {shlex.quote(str(result.folder))} DATA")


@app.command()
def train(
    context: typer.Context,
    data: Source,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A registered method. [default: lora, if it beats the floor]"
        ),
    ] = None,
    model: Model = None,
    minutes: Minutes = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="Go on from a folder that train wrote."),
    ] = None,
    scale: Scale = None,
    register: Register = None,
    device: Device = None,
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
    """Train a model on your data, and write it as a PEFT adapter with a model card.

    Run the same command again to go on after an interruption.
    """
    from adapterbook.apply import train

    train(
        data,
        out,
        method=method,
        model=model,
        minutes=minutes,
        start=start,
        scale=scale,
        device=device,
        say=_say,
        **_reading(context),
    )
    _say(f"To apply it: adapterbook predict {shlex.quote(str(out))} DATA")


@app.command()
def predict(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder that train or compare wrote.")
    ],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="A CSV, TSV, text, JSON Lines, JSON or Parquet file, or a folder of images.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A new .csv, .tsv or .jsonl file. [default: CSV on standard output]",
        ),
    ] = None,
    register: Register = None,
    device: Device = None,
    text_column: Text = None,
    pair_column: Pair = None,
    header_row: HeaderRow = None,
    encoding: Encoding = None,
) -> None:
    """Write your rows in their order, each with a prediction and, for a class, its confidence."""
    from adapterbook.apply import predict

    predict(
        folder, data, out, device=device, say=partial(typer.echo, err=True), **_reading(context)
    )


@app.command()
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


def _reading(context: typer.Context) -> dict[str, Any]:
    """Collect the flags that say how to read the data."""
    from adapterbook.data.user import Options

    names = {field.name for field in fields(Options)}
    return {name: value for name, value in context.params.items() if name in names}


def _say(line: str) -> None:
    try:
        print(line, flush=True)
    except UnicodeEncodeError:  # a label that the terminal's encoding lacks
        print(line.encode("ascii", "backslashreplace").decode(), flush=True)


def _pairs(items: Sequence[str] | None, usage: str) -> dict[str, str]:
    pairs = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"{item!r} has no value. Write {usage}.")
        pairs[name] = value
    return pairs


def _join_parameters(words: Sequence[str]) -> list[str]:
    """Turn papermill's ``-p NAME VALUE`` into ``-p NAME=VALUE``, which Typer can repeat."""
    joined: list[str] = []
    for word in words:
        after_name = joined[-2:-1] in (["-p"], ["--parameter"]) and "=" not in joined[-1]
        if after_name and word != "-p" and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _flush() -> None:
    """Send on what was printed. Python would otherwise meet a failure only as it exits."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        raise OSError(error.errno, error.strerror, "standard output") from None


def main(words: Sequence[str] | None = None) -> None:
    """Run a command. Bad input exits with 2, and a failed run or build with 1."""
    try:
        try:
            app(_join_parameters(sys.argv[1:] if words is None else words), prog_name="adapterbook")
        finally:
            _flush()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except (RuntimeError, OSError) as error:
        from adapterbook.book import BuildFailed
        from adapterbook.runs import RunsFailed

        if not isinstance(error, RunsFailed | BuildFailed | OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
