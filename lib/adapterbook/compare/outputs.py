"""What a comparison leaves in its folder: the table, the adapters and the lines that load them."""

import csv
import json
import re
import shutil
from collections.abc import Sequence

from adapterbook.compare.plan import ADAPTERS
from adapterbook.compare.result import Comparison
from adapterbook.data.task import Task
from adapterbook.runs.files import write_whole
from adapterbook.runs.store import Store

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")


def write_table(result: Comparison) -> None:
    """Write ``results.csv``. A text that a spreadsheet would compute gets a leading apostrophe."""
    frame = result.runs()
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = ["'" * bool(_FORMULA.match(text)) + text for text in frame[name]]
    text = frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    write_whole(result.folder / "results.csv", text)


def write_adapters(result: Comparison, tasks: Sequence[Task], store: Store) -> None:
    """Copy out the runs to keep, each with its label names, if their weights are in the store."""
    for place in ADAPTERS:
        target, record = result.folder / place, result.saved.get(place)
        if record is None:
            shutil.rmtree(target, ignore_errors=True)
        elif (source := store.workdir(record.spec) / "adapter").is_dir():
            draft = result.folder / f".{place}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(source, draft)
            if labels := tasks[-1].labels:
                write_whole(draft / "labels.json", json.dumps(labels, indent=1) + "\n")
            shutil.rmtree(target, ignore_errors=True)
            draft.rename(target)
    if result.has_adapter:
        if tasks[0].kind == "image_classification":
            tasks[0].validation[0]["image"].save(result.folder / "example.png")
        write_whole(result.folder / "load.py", result.lines("Path(__file__).parent"))
