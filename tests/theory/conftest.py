import pytest

from skipscope.theory.own_draw import OwnDraw


@pytest.fixture(autouse=True)
def theory_alone(request, monkeypatch):
    """These tests hold the theory's own marks to account, so no measurement may add to them."""
    if request.module.__name__ != "tests.theory.test_own_draw":
        monkeypatch.setattr(OwnDraw, "marked", lambda self, profile, graph: profile)
