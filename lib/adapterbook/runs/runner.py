"""From specs to records: look each up, and train those that are missing."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from uuid import uuid4

from adapterbook.errors import InputError
from adapterbook.runs.executors import run_here, run_in_workers
from adapterbook.runs.files import file_hash, writing
from adapterbook.runs.job import Cause, Job
from adapterbook.runs.launchers import refuse_launcher
from adapterbook.runs.outcome import Outcome
from adapterbook.runs.progress import Progress, total_steps
from adapterbook.runs.record import Record
from adapterbook.runs.session import Request, Session
from adapterbook.runs.spec import Spec
from adapterbook.runs.staleness import Checker
from adapterbook.runs.store import Store

#: Stands in for a run that failed, or that a dry run found missing. It is never stored.
_UNTRAINED = Outcome(status="diverged", metric="", train_seconds=0, seconds=0, peak_memory_bytes=0)


class RunsFailed(RuntimeError):
    """Some runs left no record. All the others finished, and were recorded."""


def is_untrained(record: Record) -> bool:
    """Say whether a record only stands in for a run that a dry run found missing."""
    return record.outcome is _UNTRAINED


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
        jobs = {spec.key: self._job(spec, weights, checker) for spec in specs}
        # Reading first finds a damaged record before any time is spent on training.
        found = {key: self.store.get(job.spec) for key, job in jobs.items() if job.done()}
        missing = [job for key, job in jobs.items() if key not in found]
        if studied := [run for job in missing for run in job.spec.runs]:
            from adapterbook.runs.studies import prepare

            for job in missing:
                if job.spec.study:
                    prepare(job.spec)  # a slip is found before any weights are trained again
            self.run(studied, f"{title}, weights", weights=True)  # the book keeps none
        if session.ledger:
            with writing(session.ledger), session.ledger.open("a", encoding="utf-8") as ledger:
                for key, job in jobs.items():
                    request = Request(spec=job.spec, missing=key not in found)
                    print(request.model_dump_json(), file=ledger)
        failed: list[Job] = []
        if missing and not session.dry_run:
            refuse_launcher()
            for device in sorted({job.spec.device for job in missing}):
                self._train([job for job in missing if job.spec.device == device], title)
            for job in missing:
                if job.done():
                    found[job.spec.key] = self.store.get(job.spec)
                else:
                    failed.append(job)
        records = [found.get(spec.key) or Record(spec=spec, outcome=_UNTRAINED) for spec in specs]
        return records, failed

    def _job(self, spec: Spec, weights: bool, checker: Checker) -> Job:
        stale = None
        with suppress(InputError) if self.fresh else nullcontext():  # it mends a damaged record
            if checker.stale(spec) and (path := self.store.locate(spec.key)):
                stale = file_hash(path)
        shared = {"store": self.store, "processes": self.session.processes, "fresh": self.fresh}
        return Job.model_validate({"spec": spec, "weights": weights, "stale": stale, **shared})

    def _train(self, jobs: list[Job], title: str) -> None:
        session = self.session
        jobs.sort(key=lambda job: -total_steps(job.spec))  # no worker is left with a long tail
        for job in jobs:
            job.reset()
        progress = Progress(title, jobs, terminal=session.ledger is not None)
        try:
            if session.slurm:
                from adapterbook.runs.slurm import run_on_slurm

                run_on_slurm(jobs, session.slurm, session.workers, progress.tick)
            elif session.workers == 0:
                run_here(jobs, progress.tick)
            else:
                run_in_workers(jobs, session.workers, progress.tick)
        finally:
            progress.close()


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
