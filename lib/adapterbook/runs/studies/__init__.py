"""Studies: measurements of trained weights, which are stored as records. This loads torch."""

import inspect
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.runs.outcome import Outcome, rounded
from adapterbook.runs.record import Record
from adapterbook.runs.registry import STUDIES
from adapterbook.runs.spec import Spec
from adapterbook.runs.studies.bench import Trained
from adapterbook.runs.training import process
from adapterbook.runs.training.learner import Diverged


def prepare(spec: Spec) -> Callable[[Sequence[Trained]], dict[str, Any]]:
    """Return a spec's study as a function of its runs, or refuse it. This needs no weights."""
    assert spec.study
    name, options, count = spec.study.name, spec.study.options, len(spec.runs)
    known = STUDIES[name]
    if spec.study.version != known.version:
        raise InputError(f"Version {known.version} of the {name} study is installed, not this one.")
    if not known.least <= count <= (known.most or count):
        size = known.most or f"at least {known.least}"
        raise InputError(f"The {name} study takes groups of {size} run(s), not of {count}.")
    if len({run.model for run in spec.runs}) > 1:
        raise InputError("The runs of one study must adapt the same model.")
    study = resolve_name(f"{__name__}.{name}:{name}")
    _, *takes = inspect.signature(study).parameters.values()
    for option in set(options) - {each.name for each in takes}:
        raise unknown(f"option of the {name} study", option, [each.name for each in takes])
    for each in takes:
        if each.default is each.empty and each.name not in options:
            raise InputError(f"The {name} study needs the option {each.name}. Pass it by name.")
    return lambda runs: study(runs[0] if known.most == 1 else runs, **options)


def measure(spec: Spec, records: Sequence[Record], workdirs: Sequence[Path]) -> Outcome:
    """Carry out a spec's study, given the record and the folder of each of its runs.

    The outcome describes the first run, but has the study's results as its probes and the study's
    own time and memory. If any run diverged, so has the study.
    """
    study = prepare(spec)
    start = time.perf_counter()
    found: dict[str, Any] = {"status": "diverged", "metrics": {}, "probes": {}}
    with process.quiet(), process.PeakMemory(process.join(spec.device)) as memory:
        try:
            if all(record.outcome.status == "finished" for record in records):
                runs = [Trained(*pair) for pair in zip(spec.runs, workdirs, strict=True)]
                found = {"probes": rounded(study(runs))}
        except Diverged:
            pass
        peak = memory.read()
    seconds = time.perf_counter() - start
    return records[0].outcome.but(
        **found, curves={}, train_seconds=0.0, seconds=seconds, peak_memory_bytes=peak
    )
