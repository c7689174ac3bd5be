"""``adapterbook run``: executing chapters, or listing what they lack."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from adapterbook.book import stored
from adapterbook.book.execution import (
    Execution,
    check_parameters,
    check_publishable,
    execute,
    keep,
    write_into_book,
)
from adapterbook.data.task import Task
from adapterbook.errors import InputError
from adapterbook.runs.estimate import Speed, duration, estimate
from adapterbook.runs.machine import gpus
from adapterbook.runs.parameters import Session
from adapterbook.runs.places import book_root
from adapterbook.runs.runner import RunsFailed, describe
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store


def run_chapters(
    chapters: Sequence[str],
    parameters: Mapping[str, Any],
    session: Session,
    publish: bool = False,
    say: Callable[[str], None] = print,
) -> None:
    """Execute notebooks. One that fails does not stop the others, and leaves no output.

    Args:
        chapters: Their names; none means all.
        parameters: Overrides, each passed to the notebooks that have it.
        session: How to carry out their runs.
        publish: Also write the notebooks, and the records that they use, into the book.
        say: Takes each line of the account.
    """
    root = book_root()
    paths = stored.find(root, chapters)
    check_parameters(root, paths, parameters)
    if publish:
        check_publishable(root, parameters)
        parameters = {**parameters, "device": "cpu"}
    if session.slurm:
        from adapterbook.runs.slurm import check

        check(session.slurm)
    store = Store.open(parameters.get("results_dir"))
    session = session.but(token=uuid4().hex)
    scale = parameters.get("scale")

    failures: dict[Path, Exception] = {}
    listed: dict[str, float | str] = {}
    for path in paths:
        say(f"{'Reading' if session.dry_run else 'Running'} {path}")
        try:
            execution = execute(root, path, parameters, session)
            if session.dry_run:
                if execution.error and execution.missing:
                    # A cell that needs a missing result must not hide the runs of later cells.
                    execution = execute(root, path, parameters, session, past_errors=True)
                # The paper's models are too large to load on a CPU merely for an estimate.
                _list_missing(execution, store, scale != "paper" or bool(gpus()), listed, say)
                continue
            if execution.error:
                raise execution.error
            if publish:  # its only parameter is the device, which is the book's own
                stored.drop_injected(execution.notebook)
                stored.clean(execution.notebook)
            target = keep(execution, path, store, scale == "smoke", say)
            say(f"Wrote {write_into_book(execution, root, path, store) if publish else target}")
        except (InputError, RunsFailed) as error:
            failures[path] = error
    if session.dry_run and (listed or not failures):
        say(_total(listed))
    if failures:
        bad_input = all(isinstance(error, InputError) for error in failures.values())
        message = "\n\n".join(f"{path}: {error}" for path, error in failures.items())
        raise (InputError if bad_input else RunsFailed)(message)


def _list_missing(
    execution: Execution,
    store: Store,
    measure: bool,
    listed: dict[str, float | str],
    say: Callable[[str], None],
) -> None:
    asked, missing = execution.asked, list(execution.missing.values())
    if execution.error and not missing:
        raise execution.error
    say(f"  {len(asked) - len(missing)} of {len(asked)} runs are on record.")
    new = [spec for spec in missing if spec.key not in listed]
    for spec, cost in zip(new, estimate(new, store, _time_run if measure else None), strict=True):
        listed[spec.key] = cost
        time = f"time unknown: {cost}" if isinstance(cost, str) else f"about {duration(cost)}"
        say(f"  {describe(spec)}: {time}")
    if any(spec.split == "validation" for spec in missing):
        say("  Tuning may add trials, and may choose other rates than those of the test runs here.")
    if execution.error:
        say("  Some cells failed without these results, and may ask for more runs with them.")


def _time_run(spec: Spec, task: Task) -> Speed:
    from adapterbook.runs.training import time_run  # which loads torch

    return time_run(spec, task)


def _total(costs: Mapping[str, float | str]) -> str:
    if not costs:
        return "Nothing to train."
    known = [cost for cost in costs.values() if not isinstance(cost, str)]
    if not known:
        return f"{len(costs)} runs to train, of unknown cost."
    rest = f", and {len(costs) - len(known)} of unknown cost" if len(known) < len(costs) else ""
    return f"{len(known)} runs to train, about {duration(sum(known))} on one worker{rest}."
