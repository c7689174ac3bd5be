"""Studies: measurements of trained weights, which are stored as records.

A study is a function in a notebook. It takes one or several :class:`Trained` runs and its options,
and returns a dict of numbers. Importing this module loads no torch.
"""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from adapterbook.errors import InputError, unknown
from adapterbook.runs import cells
from adapterbook.runs.record import Outcome, rounded
from adapterbook.runs.spec import Spec
from adapterbook.runs.store import Store


def code_of(spec: Spec) -> cells.Code:
    """Return the code of a spec's study."""
    assert spec.study
    if code := cells.from_key(spec.study.name, spec.study.code):
        return code
    raise InputError(
        f"The code of the {spec.study.name} study is not here, or has changed since this spec was "
        "built. Ask for it with Lab.study."
    )


def prepare(spec: Spec) -> Callable[..., Mapping[str, Any]]:
    """Return the function of a spec's study, or refuse its runs or options before any training."""
    assert spec.study
    name, options = spec.study.name, spec.study.options
    if len({run.model for run in spec.runs}) > 1:
        raise InputError("The runs of one study must adapt the same model.")
    function = getattr(code_of(spec).run(), name)
    signature = inspect.signature(function)
    try:
        for key, value in signature.bind(*spec.runs, **options).arguments.items():
            if isinstance(value, Spec) and signature.parameters[key].default is not signature.empty:
                raise TypeError(f"{key} is an option")
    except TypeError as error:
        for option in sorted(set(options) - set(signature.parameters)):
            raise unknown(f"option of the {name} study", option, signature.parameters) from None
        raise InputError(
            f"The study {name}{signature} cannot take a group of {len(spec.runs)} run(s) with "
            f"these options: {error}. Change `together`, or the options."
        ) from None
    return function


def measure(spec: Spec, store: Store) -> Outcome:
    """Carry out a spec's study, on runs whose records and weights are in the store.

    The outcome describes the first run, but has the study's results as its probes and the study's
    own time and memory. If any run diverged, so has the study.
    """
    from adapterbook.runs.training import process
    from adapterbook.runs.training.bench import Trained
    from adapterbook.runs.training.bf16 import products
    from adapterbook.runs.training.learner import Diverged

    assert spec.study
    function, start = prepare(spec), time.perf_counter()
    records: Sequence[Any] = [store.get(run) for run in spec.runs]
    found: dict[str, Any] = {"status": "diverged", "metrics": {}, "probes": {}}
    with process.quiet(), process.PeakMemory(process.join(spec.device)) as memory, products(spec):
        try:
            if all(record.finished for record in records):
                runs = [Trained(run, store.workdir(run)) for run in spec.runs]
                results = function(*runs, **spec.study.options)
                if not isinstance(results, Mapping):
                    raise InputError(f"The {spec.study.name} study must return a dict of results.")
                found = {"probes": rounded(results)}
        except Diverged:
            pass
        peak = memory.read()
    seconds = time.perf_counter() - start
    return records[0].outcome.but(
        **found, curves={}, marks=None, train_seconds=0.0, seconds=seconds, peak_memory_bytes=peak
    )
