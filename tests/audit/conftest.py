import pytest


@pytest.fixture
def short_squares(monkeypatch):
    """Fewer queries only make the search weaker, and the tests much quicker."""
    monkeypatch.setattr("robaudit.attacks.extensions.WITHOUT_GRADIENTS", ())
