"""Downloads, against a server on loopback."""

import dataclasses
import gzip
import hashlib
import http.server
import socket
import threading

import pytest

from experiments.data import DataError
from experiments.data.sources import Source

CONTENT = gzip.compress(bytes(range(256)) * 1000, compresslevel=0)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/missing":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        if self.path == "/labelled":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write({"/cut": CONTENT[:100_000], "/other": CONTENT[::-1]}.get(self.path, CONTENT))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCSO_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def source(server, *paths):
    urls = tuple(f"http://127.0.0.1:{server.server_port}/{path}" for path in paths)
    return Source(("file.bin",), ("set",), urls, f"sha256:{hashlib.sha256(CONTENT).hexdigest()}")


def test_a_file_comes_once_from_the_first_sound_mirror(server, tmp_path):
    mirrored = source(server, "missing", "cut", "whole", "other")
    assert mirrored.locate(None) == mirrored.locate(None) == tmp_path / "set" / "file.bin"
    assert [path.read_bytes() for path in (tmp_path / "set").iterdir()] == [CONTENT]
    assert server.requests == ["/missing", "/cut", "/whole"]


@pytest.mark.parametrize(
    ("path", "reason"), [("missing", "404"), ("cut", "IncompleteRead"), ("other", "does not match the known hash")]
)
def test_a_failed_download_says_why_and_leaves_nothing(server, tmp_path, path, reason):
    with pytest.raises(DataError, match=rf"cannot download file.bin .*/{path}: .*{reason}.*--data-dir"):
        source(server, path).locate(None)
    assert not list((tmp_path / "set").iterdir())


def test_a_download_stays_packed_and_others_can_read_it(server):
    path = source(server, "labelled").locate(None)
    assert path.read_bytes() == CONTENT
    assert path.stat().st_mode & 0o044 == 0o044


def test_no_network_is_named_plainly(server, monkeypatch):
    def offline(*arguments, **options):
        raise socket.gaierror(-3, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    with pytest.raises(
        DataError, match=r"/whole: \[Errno -3\] Temporary failure in name resolution\)\. Get it by hand"
    ):
        source(server, "whole").locate(None)


def test_a_cache_that_cannot_be_written_is_named(server, tmp_path, monkeypatch):
    (tmp_path / "taken").touch()
    monkeypatch.setenv("JAXCSO_CACHE", str(tmp_path / "taken"))
    with pytest.raises(DataError, match=r"Not a directory: .*taken.*--data-dir"):
        source(server, "whole").locate(None)


def test_a_repacked_file_in_the_cache_is_kept(server, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "file.bin").write_bytes(b"repacked")
    assert source(server, "whole").locate(None).read_bytes() == b"repacked"
    assert not server.requests


def test_an_interrupted_download_leaves_nothing(server, tmp_path, monkeypatch):
    def interrupt(self, size):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        source(server, "whole").locate(None)
    assert not list((tmp_path / "set").iterdir())


def test_a_data_dir_is_only_read(server, tmp_path):
    with pytest.raises(DataError, match=r"file.bin is not in .* Get it from http://127.0.0.1.*/whole"):
        source(server, "whole").locate(tmp_path)
    with pytest.raises(DataError, match="typo: no such folder"):
        source(server, "whole").locate(tmp_path / "typo")
    assert not server.requests and not list(tmp_path.iterdir())


def test_a_folder_with_the_name_of_its_file_is_not_taken_for_it(server, tmp_path):
    (tmp_path / "set").mkdir()
    assert dataclasses.replace(source(server, "whole"), names=("set",)).locate(None).read_bytes() == CONTENT
