import base64
import gzip
import json
import os
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.asyn import sync

from hydratron.data import describe, prepare, retrying
from hydratron.data.files import expand, read_bytes
from hydratron.data.shard import filesystem_of
from hydratron.errors import UserError
from tests.data.corpora import numbered_rows, packed, take, write_falcon


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder to those who know the password or the token."""

    def send_head(self):
        if self.server.outage:
            self.server.outage -= 1
            return self.send_error(503)
        password = "Basic " + base64.b64encode(b"reader:sesame").decode()
        if self.headers["Authorization"] != password and not self.path.endswith("?token=sesame"):
            return self.send_error(403)
        if self.command == "GET":
            self.server.downloads.append(self.path)
        return super().send_head()

    def send_header(self, name, value):
        if name not in self.server.withheld:
            super().send_header(name, value)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    folder = tmp_path / "served"
    write_falcon(folder, [2, 3, 1])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.folder, server.downloads, server.withheld = folder, [], ()
        server.outage = 0  # requests
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://reader:sesame@{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("url", ["http://reader:sesame@{}/meta.json", "http://{}/meta.json?token=sesame"])
def test_a_remote_corpus_equals_the_local_one_and_keeps_its_secret(tmp_path, server, open_corpus, url):
    (server.folder / "meta.json").write_text('["00.parquet", "01.pkl", "02.pkl"]')
    local = open_corpus("falcon", server.folder / "meta.json").stream(2)
    local.skip(1)
    for _ in range(2):
        remote = open_corpus("falcon", url.format(server.host)).stream(2)
        remote.load_state_dict(local.state_dict())
        assert take(remote, 3) == take(local, 3)
    assert sum(path.startswith("/01.pkl") for path in server.downloads) == 1
    assert "sesame" not in json.dumps(remote.state_dict()) + repr(describe(remote))
    for path in (tmp_path / ".cache").rglob("*"):
        assert "sesame" not in path.name and (path.is_dir() or b"sesame" not in path.read_bytes())


def test_a_remote_file_folder_and_glob(server, open_corpus, tokenizer):
    (server.folder / "text").mkdir()
    (server.folder / "text/a.txt.gz").write_bytes(gzip.compress(b"Some words from far away."))
    for path in ("text/a.txt.gz", "text", "text/", "text/*.gz"):
        corpus = open_corpus(
            "text", f"{server.url}/{path}", tokenizer=tokenizer, seq_len=4, val_fraction=0, shuffle=False
        )
        assert take(corpus.stream(1), 1) == [packed(tokenizer, ["Some words from far away."])[:4]]


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.txt", "/sub", "/.hidden"])
@pytest.mark.parametrize("remote", ["http", "memory"])
def test_a_remote_listing_equals_the_local_one(server, remote, pattern):
    memory = fsspec.filesystem("memory")
    for name in "a.txt", "sub/b.txt", "sub/.c.txt", ".hidden/d.txt":
        (path := server.folder / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("words")
        memory.pipe(f"/served/text/{name}", b"words")
    roots = f"{server.folder}/text", f"{server.url}/text" if remote == "http" else "memory:///served/text"
    local, listed = ([url.removeprefix(root) for url in expand(root + pattern)] for root in roots)
    assert listed == local != []


@pytest.mark.parametrize("name", ["é b.txt", "%C3%A9%20b.txt"])
def test_a_signed_query_arrives_as_it_was_typed(server, name):
    (server.folder / "é b.txt").write_text("words")
    assert read_bytes(f"{server.url}/{name}?signature=a%2Fb%3A") == b"words"
    assert server.downloads == ["/%C3%A9%20b.txt?signature=a%2Fb%3A"]


def test_a_download_may_take_as_long_as_it_needs(server):
    filesystem, _ = filesystem_of(server.url)
    timeout = sync(filesystem.loop, filesystem.set_session).timeout
    assert timeout.total is None and timeout.sock_read


def test_a_chained_url_is_refused(open_corpus):
    with pytest.raises(UserError, match="unpack the archive"):
        open_corpus("tokens", "zip://*.npy::/data/a.zip")


@pytest.mark.parametrize("withheld", [(), ("Last-Modified",)])
def test_a_changed_remote_file_misses_the_cache(server, open_corpus, withheld):
    server.withheld = withheld
    os.utime(server.folder / "00.pkl", (0, 0))
    prepare(open_corpus("falcon", f"{server.url}/meta.json"))
    (server.folder / "00.pkl").write_bytes(pickle.dumps(numbered_rows(7, 2)))
    corpus = open_corpus("falcon", f"{server.url}/meta.json", shuffle=False)
    assert take(corpus.stream(2), 1) == numbered_rows(7, 2)


def test_errors_name_the_file_without_the_credentials(server, open_corpus):
    corpus = open_corpus("falcon", f"{server.url}/meta.json", seq_len=4)
    (server.folder / "01.pkl").unlink()
    attempts = {
        r"01\.pkl could not be downloaded": lambda: next(corpus.stream(1)),
        r"01\.pkl is missing": lambda: open_corpus("falcon", f"{server.url}/meta.json"),
        r"a\.npy cannot be read.*403": lambda: open_corpus("tokens", f"http://{server.host}/a.npy?x=sesame"),
        r"meta\.json cannot be read.*403": lambda: open_corpus(
            "falcon", f"http://a:sesame@{server.host}/meta.json"
        ),
        r"none\.txt does not exist": lambda: open_corpus("text", f"{server.url}/none.txt"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(UserError, match=f"{server.host}/{message}") as caught:
            attempt()
        assert "sesame" not in str(caught.value)


def test_a_server_in_passing_trouble_is_asked_again(server, open_corpus, monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES", (0.01,) * 8)
    server.outage = 7
    corpus = open_corpus("falcon", f"{server.url}/meta.json", seq_len=4, shuffle=False)
    server.outage = 10**6
    with pytest.raises(UserError, match=r"00\.pkl could not be downloaded.*503"):
        next(corpus.stream(1))
    server.outage = 7
    assert take(corpus.stream(5), 1) == numbered_rows(0, 2) + numbered_rows(1, 3)
    server.outage = 5
    assert prepare(corpus).shards == 3
