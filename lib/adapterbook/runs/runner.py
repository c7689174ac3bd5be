"""From specs to records: look each up, and train those that are missing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal
from uuid import uuid4

from tqdm import tqdm

from adapterbook.errors import InputError
from adapterbook.runs import studies
from adapterbook.runs.estimate import ranks_for, total_steps
from adapterbook.runs.files import file_hash
from adapterbook.runs.job import Cause, Job
from adapterbook.runs.machine import refuse_launcher
from adapterbook.runs.parameters import Session, is_watched, mark, terminal
from adapterbook.runs.precision import Precisions
from adapterbook.runs.record import Outcome, Record
from adapterbook.runs.registry import registration
from adapterbook.runs.spec import Spec
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Store
from adapterbook.runs.workers import Tick, run_here, run_in_workers


class RunsFailed(RuntimeError):
    """Some runs left no record. All the others finished, and were recorded."""


def describe(spec: Spec) -> str:
    """Name a run in one line."""
    study = f"{spec.study.name} study of " if spec.study else ""
    return (
        f"{spec.key} {study}{spec.method.name} on {spec.data.name}, lr {spec.training.lr:g}, "
        f"{spec.training.steps} steps, seed {spec.seed}, {spec.split}"
    )


class Runner:
    """Gets the records of specs.

    Args:
        store: Where records are looked up and written.
        session: How to train. By default, as ``adapterbook run`` asked, or in local workers.
        fresh: Retrain each spec the first time that it is asked for.
    """

    def __init__(self, store: Store, session: Session | None = None, fresh: bool = False) -> None:
        self.store, self.session = store, session or Session.current()
        self.fresh = (self.session.token or uuid4().hex) if fresh else None

    def run(
        self, specs: Iterable[Spec], title: str = "training", *, weights: bool = False
    ) -> list[Record]:
        """Return a record for each spec, in order.

        Args:
            specs: The runs. One whose data or model has changed since its record is trained again.
            title: Names them in the line of progress.
            weights: Also train those whose weights are missing or damaged.

        Raises:
            InputError: Runs failed, all on bad input.
            RunsFailed: Runs failed. Either error comes only after all other runs have ended.
        """
        records, failed = self.attempt(list(specs), title, weights=weights)
        raise_for(failed, len({record.spec.key for record in records}))
        return records

    def attempt(
        self, specs: Sequence[Spec], title: str, *, weights: bool = False
    ) -> tuple[list[Record], list[Job]]:
        """Do as :meth:`run`, but return the jobs that failed. Their records have no score."""
        session, checker = self.session, Checker(self.store)
        specs = list(map(Precisions(self.store, bool(session.slurm)).settle, specs))
        jobs = {spec.key: self._job(spec, weights, checker) for spec in specs}
        # Reading first finds a damaged record before any time is spent on training.
        found = {key: self.store.get(job.spec) for key, job in jobs.items() if job.done()}
        missing = [_with_code(job) for key, job in jobs.items() if key not in found]
        if studied := [run for job in missing for run in job.spec.runs]:
            self.run(studied, f"{title}, weights", weights=True)  # the book keeps none
        if session.token:  # the command that runs this notebook lists or publishes them
            asked = [[job.spec.model_dump(mode="json"), key in found] for key, job in jobs.items()]
            mark("runs", asked)  # type: ignore[arg-type]
        failed: list[Job] = []
        if missing and not session.dry_run:
            refuse_launcher()
            for kind in sorted({(job.spec.device, job.processes) for job in missing}):
                self._train([j for j in missing if (j.spec.device, j.processes) == kind], title)
            for job in missing:
                if job.done():
                    found[job.spec.key] = self.store.get(job.spec)
                else:
                    failed.append(job)
        status: Literal["untrained", "failed"] = "untrained" if session.dry_run else "failed"
        empty = Outcome(status=status, metric="", train_seconds=0, seconds=0, peak_memory_bytes=0)
        return [found.get(spec.key) or Record(spec=spec, outcome=empty) for spec in specs], failed

    def _job(self, spec: Spec, weights: bool, checker: Checker) -> Job:
        stale = None
        with suppress(InputError) if self.fresh else nullcontext():  # it mends a damaged record
            if checker.stale(spec) and (path := self.store.locate(spec.key)):
                stale = file_hash(path)
        processes = ranks_for(spec, self.session.processes)
        shared = {"store": self.store, "processes": processes, "fresh": self.fresh}
        return Job.model_validate({"spec": spec, "weights": weights, "stale": stale, **shared})

    def _train(self, jobs: list[Job], title: str) -> None:
        session = self.session
        # A queue that is stopped leaves whole seeds, and a worker reuses what a seed's arms share.
        # Within a seed, the longest go first, so that no worker is left with a long tail.
        jobs.sort(key=lambda job: (job.spec.seed, -total_steps(job.spec)))
        for job in jobs:
            job.reset()
        with _progress(title, jobs, in_cell=is_watched()) as tick:
            if session.slurm:
                from adapterbook.runs.slurm import run_on_slurm

                run_on_slurm(jobs, session.slurm, session.workers, tick)
            elif session.workers == 0:
                run_here(jobs, tick)
            else:
                run_in_workers(jobs, session.workers, tick)


def _with_code(job: Job) -> Job:
    """Add what a notebook has defined for a job. A slip is found before anything is trained."""
    methods = {}
    for run in job.spec.runs or [job.spec]:
        code = registration(run.method.name).code
        if run.method.code != (code and code.hash):
            raise InputError(
                f"{run.method.name} has been registered anew since this spec was built. "
                "Build the spec again."
            )
        if code:
            code.check()
            methods[run.method.name] = code
    if not job.spec.study:
        return job.but(methods=methods)
    studies.prepare(job.spec)
    return job.but(methods=methods, study=studies.code_of(job.spec))


class _CellOutput:
    """A file that shows its last line under the running cell, and leaves nothing in a notebook."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self.handle = display({}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self.handle.update({"text/plain": text.strip()} if text.strip() else {}, raw=True)


@contextmanager
def _progress(title: str, jobs: Sequence[Job], in_cell: bool) -> Iterator[Tick]:
    """Show the runs that are done and the time that is left. A log gets a line every 10 seconds."""
    file: Any = _CellOutput() if in_cell else terminal()
    sizes = [total_steps(job.spec) + 1 for job in jobs]

    def tick(ended: Sequence[Job]) -> None:
        over = {id(job) for job in ended}
        shares = (1.0 if id(job) in over else job.fraction() for job in jobs)
        done = sum(size * share for size, share in zip(sizes, shares, strict=True))
        bar.set_description_str(f"{title}: {len(over)}/{len(jobs)} runs", refresh=False)
        bar.update(int(done) - bar.n)

    with tqdm(
        desc=f"{title}: 0/{len(jobs)} runs",
        total=sum(sizes),
        file=file,
        leave=not in_cell,
        mininterval=0.4 if in_cell or file.isatty() else 10,
        miniters=0,
        smoothing=0.05,
        bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed} spent, {remaining} left",
    ) as bar:
        yield tick
        tick([job for job in jobs if job.done()])


def raise_for(failed: Sequence[Job], attempted: int) -> None:
    """Raise one error that lists the jobs that failed, if any did."""
    if not failed:
        return
    causes: dict[tuple[str, Cause], list[Job]] = {}
    for job in failed:
        causes.setdefault(job.failure(), []).append(job)
    lines = [f"{len(failed)} of {attempted} runs failed. Running again retries only those."]
    for (message, cause), jobs in causes.items():
        lines += [message, *(f"  {describe(job.spec)}" for job in jobs)]
        if cause == "other":
            lines.append(f"  Log: {jobs[0].store.note(jobs[0].spec, 'log')}")
    error = InputError if all(cause == "input" for _, cause in causes) else RunsFailed
    raise error("\n".join(lines))
