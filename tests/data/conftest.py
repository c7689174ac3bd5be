import datasets
import pytest

from adapterbook.data import copies, fetching


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty data folder, and no remote source unless a test supplies one."""

    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("ADAPTERBOOK_DATA", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(copies, "urlopen", unreachable)
    for module in (copies, fetching):
        monkeypatch.setattr(module, "cached_assets_path", lambda name: tmp_path / "cache")
    return tmp_path
