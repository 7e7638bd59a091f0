"""Downloads, from a server on the loopback address."""

import functools
import hashlib
import http.server
import threading

import pooch
import pytest

import rnn_jax as rnn
from rnn_jax.data import downloads


@pytest.fixture
def served(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(b"abc")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        line = f"set/a.txt {hashlib.sha256(b'abc').hexdigest()} http://127.0.0.1:{server.server_port}/a.txt"
        (tmp_path / "registry.txt").write_text(line)
        monkeypatch.setattr(downloads, "REGISTRY", tmp_path / "registry.txt")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "a.txt"
        server.shutdown()


def test_a_file_is_downloaded_once(served):
    path = rnn.data.fetch("set/a.txt")
    served.unlink()
    assert rnn.data.fetch("set/a.txt") == path and path.read_bytes() == b"abc"
    assert rnn.data.fetch("set/a.txt", served.parent) == served.parent / "set/a.txt"


def test_a_changed_missing_or_unknown_file_is_refused(served):
    served.write_bytes(b"abd")
    with pytest.raises(rnn.InputError, match="SHA256"):
        rnn.data.fetch("set/a.txt")
    served.unlink()
    with pytest.raises(rnn.InputError, match=r"404.*Give a folder"):
        rnn.data.fetch("set/a.txt")
    with pytest.raises(rnn.InputError, match=r"there are set/a\.txt"):
        rnn.data.fetch("b.txt")
