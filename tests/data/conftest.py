import pytest


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """An empty cache, and no data set on disk."""
    monkeypatch.setenv("SKIPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SKIPSCOPE_DATA", raising=False)
    monkeypatch.setattr("skipscope.data.builtin.SYSTEM_FOLDER", tmp_path / "system")
