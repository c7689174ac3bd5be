"""``adapterbook run``: executing chapters through papermill, or listing what they lack."""

import builtins
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from papermill.translators import translate_parameters

from adapterbook.book import stored
from adapterbook.data.task import Task
from adapterbook.errors import InputError, unknown
from adapterbook.runs.estimate import Needs, Speed, duration, estimate
from adapterbook.runs.files import validated, write_whole
from adapterbook.runs.machine import gpus, memory
from adapterbook.runs.parameters import SESSION, Overrides, Session, interpret
from adapterbook.runs.places import PACKAGED, book_root
from adapterbook.runs.runner import RunsFailed, describe
from adapterbook.runs.settings import SCALES
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store
from adapterbook.runs.written import Written

#: Parameters that change where and whether runs are trained, and not what a chapter asks for.
BOOKKEEPING = ("fresh", "results_dir")
# The kernel's own stderr stays the terminal, where progress is shown. Its logs would only
# report the interrupt with which Jupyter shuts it down.
_KERNEL = [
    "--IPKernelApp.capture_fd_output=False",
    "--IPKernelApp.log_level=CRITICAL",
    "--IPKernelApp.exec_lines=__import__('logging').getLogger('asyncio').setLevel('CRITICAL')",
]


@dataclass(frozen=True)
class Execution:
    """A notebook that has been run, and the runs that it asked for."""

    notebook: NotebookNode
    asked: dict[str, Spec]
    #: Those of them that were not on record.
    missing: dict[str, Spec]
    error: Exception | None = None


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
    _check_parameters(root, paths, parameters)
    if publish:
        _check_publishable(root, parameters)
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
            execution = _execute(root, path, parameters, session)
            if session.dry_run:
                if execution.error and execution.missing:
                    # A cell that needs a missing result must not hide the runs of later cells.
                    execution = _execute(root, path, parameters, session, past_errors=True)
                # The paper's models are too large to load on a CPU merely for an estimate.
                timed = scale != "paper" or bool(gpus())
                _list_missing(execution, store, session, timed, listed, say)
                continue
            if execution.error:
                raise execution.error
            if publish:  # its only parameter is the device, which is the book's own
                stored.drop_injected(execution.notebook)
                stored.clean(execution.notebook)
            target = _keep(execution, path, store, scale == "smoke", say)
            say(f"Wrote {_write_into_book(execution, root, path, store) if publish else target}")
        except (InputError, RunsFailed) as error:
            failures[path] = error
    if session.dry_run and (listed or not failures):
        say(_total(listed))
    if failures:
        bad_input = all(isinstance(error, InputError) for error in failures.values())
        message = "\n\n".join(f"{path}: {error}" for path, error in failures.items())
        raise (InputError if bad_input else RunsFailed)(message)


def _check_parameters(root: Path, paths: Sequence[Path], parameters: Mapping[str, Any]) -> None:
    """Refuse a parameter that none of the notebooks has, or a bad value for a common one."""
    known = {name for path in paths for name in stored.parameter_names(stored.read(root / path))}
    for name in parameters:
        if name not in known and name not in ("scale", *BOOKKEEPING):
            raise unknown("parameter", name, known)
    if (scale := parameters.get("scale") or "cpu") not in SCALES:
        raise unknown("scale", scale, SCALES)
    common = {k: interpret(k, v) for k, v in parameters.items() if k in Overrides.model_fields}
    validated(Overrides, common, "Bad parameter")


def _check_publishable(root: Path, parameters: Mapping[str, Any]) -> None:
    """Refuse to publish what a reader's rebuild, with no parameters, would not find."""
    if root == PACKAGED:
        raise InputError("There is no book here to publish to. Run `adapterbook init DIR` first.")
    if (scale := parameters.get("scale") or "cpu") != "cpu":
        raise InputError(f"The book is published at cpu scale, so --publish refuses {scale}.")
    if changed := sorted(set(parameters) - {"scale", *BOOKKEEPING}):
        raise InputError(
            f"--publish takes the chapter's own settings, but -p changes {', '.join(changed)}. "
            "Make the change in the chapter's settings file."
        )


def _execute(
    root: Path,
    path: Path,
    parameters: Mapping[str, Any],
    session: Session,
    past_errors: bool = False,
) -> Execution:
    """Run a notebook with those of the parameters that it has, and return it cleaned."""
    notebook = stored.read(root / path)
    stored.drop_injected(notebook)
    known = stored.parameter_names(notebook)
    chosen = {name: value for name, value in parameters.items() if name in known}
    for name in ("scale", *BOOKKEEPING):
        if stored.trains(notebook) and name in parameters and name not in known:
            raise InputError(f"The parameters cell of {path} has no {name}. Add it there.")

    error: Exception | None = None
    with TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name)
        stored.write(notebook, copy)
        logging.getLogger("papermill").setLevel(logging.CRITICAL)  # its warnings are errors here
        try:
            papermill.execute_notebook(
                copy,
                copy,
                {**chosen, SESSION: session.model_dump(mode="json")},
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                stderr_file=sys.stderr,
                extra_arguments=list(_KERNEL),
                start_timeout=300,
                iopub_timeout=60,
                allow_errors=past_errors,
            )
        except papermill.PapermillExecutionError as failure:
            error = _translate(failure)
        except DeadKernelError:
            error = RunsFailed("The notebook's kernel died; it may have run out of memory.")
        notebook = stored.read(copy)

    asked, missing = {}, {}
    for fields, on_record in chain(*stored.marks(notebook, "runs")):
        spec = Spec.model_validate(fields)
        asked[spec.key] = spec
        if not on_record:
            missing[spec.key] = spec

    # Keep only the parameters that a reader of the page needs to know.
    shown = {name: value for name, value in chosen.items() if name not in BOOKKEEPING}
    if shown.get("scale") == "cpu":
        del shown["scale"]
    for cell in stored.tagged(notebook, stored.INJECTED):
        cell.source = translate_parameters("python3", "python", shown).strip()
    if not shown:
        stored.drop_injected(notebook)
    stored.clean(notebook)
    stored.note_records(notebook, asked)
    return Execution(notebook, asked, missing, error)


def _keep(
    execution: Execution, path: Path, store: Store, smoke: bool, say: Callable[[str], None]
) -> Path:
    """Write an executed notebook to the user's folder. Smoke runs are kept apart from the rest."""
    smoke = smoke or "smoke" in stored.marks(execution.notebook, "scale")
    name = "smoke" / path if smoke else path
    with Written(store.folder, say) as folder:
        content = nbformat.writes(execution.notebook) + "\n"
        folder.put(name.as_posix(), content.encode(), stays=False)
    return store.folder / name


def _write_into_book(execution: Execution, root: Path, path: Path, store: Store) -> Path:
    """Copy an executed notebook, and the records that it used, into the book."""
    if found := stored.blemishes(execution.notebook):
        raise InputError(f"Not published, because its output holds {', '.join(found)}.")
    if stored.fingerprint(stored.read(root / path)) != stored.fingerprint(execution.notebook):
        raise InputError("Not published, because it was edited while it ran. Run it again.")
    for spec in execution.asked.values():
        if spec.device != "cpu":
            raise InputError("Not published: the book holds CPU runs. Pass `device` to its Lab.")
        if os.path.isabs(spec.model):
            raise InputError(f"Not published: {spec.model} is a path of this machine.")
    for key in execution.asked:
        record = store.locate(key)
        assert record
        write_whole(root / "book" / "results" / record.name, record.read_text(encoding="utf-8"))
    stored.write(execution.notebook, root / path)
    return root / path


def _translate(failure: papermill.PapermillExecutionError) -> Exception:
    if failure.ename == "KeyboardInterrupt":
        raise KeyboardInterrupt
    if failure.ename == "InputError":
        return InputError(failure.evalue)
    if failure.ename == "RunsFailed":
        return RunsFailed(failure.evalue)
    kind = getattr(builtins, failure.ename, None)
    if isinstance(kind, type) and issubclass(kind, OSError):
        return RunsFailed(f"In cell {failure.exec_count}: {failure.evalue}")
    return RunsFailed(re.sub(r"\x1b\[[0-9;]*m", "", str(failure)).strip("\n-"))


def _list_missing(
    execution: Execution,
    store: Store,
    session: Session,
    timed: bool,
    listed: dict[str, float | str],
    say: Callable[[str], None],
) -> None:
    asked, missing = execution.asked, list(execution.missing.values())
    if execution.error and not missing:
        raise execution.error
    say(f"  {len(asked) - len(missing)} of {len(asked)} runs are on record.")
    new = [spec for spec in missing if spec.key not in listed]
    needs = _needs_of(new, session.processes) if new else []
    costs = estimate(new, store, _time_run if timed else None)
    for spec, cost, need in zip(new, costs, needs, strict=True):
        listed[spec.key] = cost
        time = f"time unknown: {cost}" if isinstance(cost, str) else f"about {duration(cost)}"
        say(f"  {describe(spec)}: {time}; {_room(spec, need, session)}")
    if any(spec.split == "validation" for spec in missing):
        say("  Tuning may add trials, and may choose other rates than those of the test runs here.")
    if execution.error:
        say("  Some cells failed without these results, and may ask for more runs with them.")
    if refusals := dict.fromkeys(str(need) for need in needs if isinstance(need, InputError)):
        raise InputError("\n".join(refusals))


def _room(spec: Spec, needs: Needs | str | InputError, session: Session) -> str:
    """Put the memory that a run needs beside what its device has."""
    if not isinstance(needs, Needs):
        return f"memory unknown: {needs if isinstance(needs, str) else 'its model does not load'}"
    need = f"about {needs.device / 1e9:.1f} GB"
    has = None if session.slurm else memory(spec.device)  # a login node says nothing of the others
    if has is None:
        return f"{need} on each device, and {needs.host / 1e9:.0f} GB of main memory"
    return f"{need} of the device's {has / 1e9:.0f} GB" + (
        ", TOO MUCH" if needs.device > has else ""
    )


def _needs_of(specs: Sequence[Spec], processes: int) -> list[Needs | str | InputError]:
    from adapterbook.runs.training import needs_of  # which loads torch

    return needs_of(specs, processes)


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
