"""Parquet files and hub data sets, which both arrive as Arrow tables."""

import json
from pathlib import Path
from typing import Any

from adapterbook.data.user.faults import explained, within
from adapterbook.data.user.names import split_of
from adapterbook.data.user.records import add_record
from adapterbook.data.user.table import Table


def read_parquet(path: Path, table: Table, split: str | None) -> None:
    """Add a Parquet file's rows to the table."""
    import pyarrow.parquet as pq

    table.read["format"] = "parquet"
    with explained(f"{path} is not a sound Parquet file", "Export it again."):
        with pq.ParquetFile(path) as file:
            within("rows", len(table) + file.metadata.num_rows, table.source)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            within("bytes", sum(group.total_byte_size for group in groups), str(path))
            rows = file.read()
        rows.validate(full=True)
        stored = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
        _add(rows, stored.get("info", {}).get("features", {}), f"{path}, row", table, split)


def read_hub(source: str, table: Table) -> None:
    """Add the rows of ``owner/name`` or ``owner/name:config`` to the table."""
    import datasets

    table.read["format"] = "hub"
    name, _, config = source.partition(":")
    problem = f"There is no file or folder {source!r}, and it could not be loaded from the hub"
    with explained(problem, "Check the path, or write owner/name or owner/name:config."):
        info = datasets.load_dataset_builder(name, config or None).info
        within("bytes", info.download_size or 0, source)
        within("rows", sum(part.num_examples for part in (info.splits or {}).values()), source)
        parts = datasets.load_dataset(name, config or None)
    for title, part in parts.items():
        if split := split_of(title) if len(parts) > 1 else "train":
            rows = part.with_format("arrow")[:]
            _add(rows, part.features.to_dict(), f"{source}, {title} row", table, split)
        else:
            table.notes.append(f"The split {title!r}, of {len(part):,} rows, is not used.")


def _add(rows: Any, features: dict[str, Any], origin: str, table: Table, split: str | None) -> None:
    kinds = {k: v for k, v in features.items() if "_type" in v and v["_type"] == "ClassLabel"}
    classes = {column: dict(enumerate(kind["names"])) for column, kind in kinds.items()}
    table.classes.update(classes)
    records = (record for batch in rows.to_batches(10_000) for record in batch.to_pylist())
    for number, record in enumerate(records, 1):
        for column in classes.keys() & record.keys():  # the hub hides a test label as -1
            record[column] = classes[column].get(record[column])
        add_record(record, f"{origin} {number}", table, split)
