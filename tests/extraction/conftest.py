import pytest
from photos import save_crops, save_model


@pytest.fixture(autouse=True)
def tiny_model_path(isolated_environment):
    return save_model()


@pytest.fixture
def decode_calls(monkeypatch):
    """Return a list to which each call of `cv2.imdecode` appends one element."""
    import cv2

    calls, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


@pytest.fixture
def crops():
    return save_crops()[1]
