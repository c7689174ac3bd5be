"""From specs to records: look each up, and train those that are missing."""

from collections.abc import Iterable, Sequence
from uuid import uuid4

from adapterbook.errors import InputError
from adapterbook.runs.executors import run_here, run_in_workers
from adapterbook.runs.job import Job
from adapterbook.runs.outcome import Outcome
from adapterbook.runs.progress import Progress, total_steps
from adapterbook.runs.record import Record
from adapterbook.runs.session import Request, Session
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store

#: What a dry run gets for a missing run. It has no score, and is never stored.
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

    def run(self, specs: Iterable[Spec], title: str = "training") -> list[Record]:
        """Return a record for each spec, in order.

        Raises:
            InputError: Runs failed, all on bad input.
            RunsFailed: Runs failed. Either error comes only after all other runs have ended.
        """
        return self._run(list(specs), title, weights=False)

    def _run(self, specs: list[Spec], title: str, weights: bool) -> list[Record]:
        session = self.session
        shared = {"store": self.store, "processes": session.processes, "fresh": self.fresh}
        jobs = {
            spec.key: Job.model_validate({"spec": spec, "weights": weights, **shared})
            for spec in specs
        }
        # Reading first finds a damaged record before any time is spent on training.
        found = {key: self.store.get(job.spec) for key, job in jobs.items() if job.done()}
        missing = [job for key, job in jobs.items() if key not in found]
        if studied := [run for job in missing for run in job.spec.runs]:
            from adapterbook.runs.studies import prepare

            for job in missing:
                if job.spec.study:
                    prepare(job.spec)  # a slip is found before any weights are trained again
            self._run(studied, f"{title}, weights", weights=True)  # the book keeps none
        if session.ledger:
            with session.ledger.open("a", encoding="utf-8") as ledger:
                for key, job in jobs.items():
                    request = Request(spec=job.spec, missing=key not in found)
                    print(request.model_dump_json(), file=ledger)
        if missing and not session.dry_run:
            for device in sorted({job.spec.device for job in missing}):
                self._train([job for job in missing if job.spec.device == device], title)
            _raise_for([job for job in missing if not job.done()], len(missing))
            found |= {job.spec.key: self.store.get(job.spec) for job in missing}
        return [found.get(spec.key) or Record(spec=spec, outcome=_UNTRAINED) for spec in specs]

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


def _raise_for(failed: Sequence[Job], attempted: int) -> None:
    if not failed:
        return
    causes: dict[tuple[str, bool], list[Job]] = {}
    for job in failed:
        causes.setdefault(job.failure(), []).append(job)
    lines = [f"{len(failed)} of {attempted} runs failed. Running again retries only those."]
    for (message, bad_input), jobs in causes.items():
        lines += [message, *(f"  {describe(job.spec)}" for job in jobs)]
        if not bad_input:
            lines.append(f"  Log: {jobs[0].store.note(jobs[0].spec, 'log')}")
    error = InputError if all(bad_input for _, bad_input in causes) else RunsFailed
    raise error("\n".join(lines))
