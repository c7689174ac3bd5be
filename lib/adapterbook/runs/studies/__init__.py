"""Studies: measurements of trained weights, which are stored as records. This loads torch."""

import inspect
import time
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.runs.outcome import Outcome
from adapterbook.runs.record import Record
from adapterbook.runs.registry import STUDIES
from adapterbook.runs.spec import Spec
from adapterbook.runs.studies.bench import Trained
from adapterbook.runs.training import process
from adapterbook.runs.training.learner import Diverged


def measure(spec: Spec, records: Sequence[Record], workdirs: Sequence[Path]) -> Outcome:
    """Carry out a spec's study, given the record and the folder of each of its runs.

    The outcome describes the first run, but has the study's results as its probes and the study's
    own time and memory. If any run diverged, so has the study.
    """
    assert spec.study
    name, options = spec.study.name, spec.study.options
    if spec.study.version != STUDIES[name]:
        raise InputError(f"Version {STUDIES[name]} of the {name} study is installed, not this one.")
    study = resolve_name(f"{__name__}.{name}:{name}")
    known = list(inspect.signature(study).parameters)[1:]
    for option in options:
        if option not in known:
            raise unknown(f"option of the {name} study", option, known)

    start = time.perf_counter()
    found: dict[str, Any] = {"status": "diverged", "metrics": {}, "probes": {}}
    with process.quiet(), process.PeakMemory(process.join(spec.device)) as memory:
        try:
            if all(record.outcome.status == "finished" for record in records):
                runs = [Trained(*pair) for pair in zip(spec.runs, workdirs, strict=True)]
                found = {"probes": _rounded(study(runs, **options))}
        except Diverged:
            pass
        peak = memory.read()
    seconds = time.perf_counter() - start
    return records[0].outcome.but(
        **found, curves={}, train_seconds=0.0, seconds=seconds, peak_memory_bytes=peak
    )


def _rounded(value: Any) -> Any:
    """Keep six digits, which keeps records small."""
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
