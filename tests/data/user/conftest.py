import csv
import io

import pytest


@pytest.fixture
def write(tmp_path):
    """Write text, bytes, or a list of records as CSV, and return the path."""

    def write(content, name="data.csv", **dialect):
        if isinstance(content, list):
            text = io.StringIO()
            writer = csv.DictWriter(text, content[0], lineterminator="\n", **dialect)
            writer.writeheader()
            writer.writerows(content)
            content = text.getvalue()
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def reviews():
    def reviews(count=20, labels=("neg", "pos")):
        return [
            {"text": f"the café film, take {i}", "label": labels[i % len(labels)]}
            for i in range(count)
        ]

    return reviews
