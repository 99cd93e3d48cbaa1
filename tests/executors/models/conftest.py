import pytest

from askmesh.executors.models import served


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(served, "RETRY_WAITS_S", (0,) * len(served.RETRY_WAITS_S))


@pytest.fixture(params=["openai", "anthropic"])
def api(request):
    return request.param
