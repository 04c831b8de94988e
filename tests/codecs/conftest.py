import pytest

from gpuaug.codecs import jpeg, png


@pytest.fixture(params=["direct", "fallback"])
def route(request, monkeypatch):
    """Decode through the shared libraries, and as a platform that hides them does."""
    if request.param == "fallback":
        monkeypatch.setattr(jpeg, "_decoder", lambda: jpeg._decode_with_pillow)
        monkeypatch.setattr(png, "_libdeflate", lambda: None)
    return request.param
