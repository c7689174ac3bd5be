"""What a comparison leaves in its folder. The user may have added to it, or changed it."""

import codecs
import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from adapterbook.compare.page import report
from adapterbook.compare.plan import ADAPTERS
from adapterbook.compare.result import Comparison, run_in
from adapterbook.data.task import Task
from adapterbook.runs import Record
from adapterbook.runs.files import damaged
from adapterbook.runs.store import Store
from adapterbook.runs.written import Written

#: Where a spreadsheet would start a formula. Excel splits at semicolons in some countries.
_FORMULA = re.compile(r"^(?=[\t\r\n])|(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
#: The files of an adapter's folder that are ours. It counts as whole once the last is there.
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "labels.json", "run.json")
_PREAMBLE = """\
from adapterbook.exits import without_tracebacks

if __name__ == "__main__":
    without_tracebacks()

"""


def write(result: Comparison, tasks: Sequence[Task], store: Store, folder: Written) -> None:
    """Write the table, the adapters, the lines that load them, and the report."""
    table = _table(result)
    folder.assume("results.csv", table)
    folder.put("results.csv", codecs.BOM_UTF8 + table)  # Excel takes no other hint of UTF-8
    for place in ADAPTERS:
        _adapter(place, result.saved.get(place), tasks[-1].labels, store, folder)
    if result.has_adapter:
        if tasks[0].kind == "image_classification":
            tasks[0].validation[0]["image"].save(picture := io.BytesIO(), "PNG")
            folder.put("example.png", picture.getvalue(), stays=True)
        lines = result.lines("Path(__file__).parent")
        folder.assume("load.py", lines.encode())
        folder.put("load.py", (_PREAMBLE + lines).encode(), stays=True)
    folder.put("report.html", report(result).encode(errors="replace"))


def _table(result: Comparison) -> bytes:
    """Return the runs as CSV. A text that a spreadsheet would compute gets an apostrophe."""
    frame = result.runs()
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = [_FORMULA.sub("'", text) for text in frame[name]]
    return frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode()


def _adapter(
    place: str, record: Record | None, labels: Sequence[str], store: Store, folder: Written
) -> None:
    """Copy out a run, with its label names, if its weights are sound. Another run makes way."""
    target = folder.folder / place
    if record and not store.has_weights(record.spec):
        return
    if not record or run_in(target) not in (None, record.spec.key):
        for name in reversed(_ADAPTER):
            folder.move(f"{place}/{name}")
    if not record:
        with suppress(OSError):  # unless the user keeps something in it
            target.rmdir()
        return
    for name in _ADAPTER:
        if name != "labels.json":
            content = (store.adapter(record.spec) / name).read_bytes()
        elif labels:
            content = (json.dumps(labels, indent=1) + "\n").encode()
        else:
            continue
        if store.sealed(record.spec) is None:  # it has not been trained since hashes were kept
            folder.assume(f"{place}/{name}", content)
        folder.put(f"{place}/{name}", content, stays=False if damaged([target / name]) else None)
