"""Downloads, against a server on the loopback interface, and the demo world's guard."""

import hashlib
import http.server
import io
import threading
import zipfile

import pytest
from helpers import STAGES, picture, reference, snapshot, stage, write

get_data = STAGES[0]


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        data, start = self.server.files[self.path[1:]], int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path[1:], start))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        self.wfile.write(data[start : self.server.cut])


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.cut, url = [], None, f"http://127.0.0.1:{server.server_port}"

        def offer(archive):
            server.files = {"real_train.txt": b"real/axe/1.jpg 0\n", "real.zip": archive}
            sums = {name: f"md5:{hashlib.md5(data).hexdigest()}" for name, data in server.files.items()}
            listed = [(f"{url}/{name}", name.removesuffix(".zip"), sums[name]) for name in sums]
            monkeypatch.setattr(get_data, "DOWNLOADS", {"domainnet": listed})

        server.offer, server.fetch = offer, lambda: stage(0, "domainnet", "--out", tmp_path)
        offer(zipped({"real/axe/1.jpg": picture(0)}))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_cut_download_continues_and_nothing_is_repeated(server, tmp_path):
    server.cut = 100
    with pytest.raises(SystemExit, match="closed early"):
        server.fetch()
    server.cut = None
    server.fetch()
    server.fetch()
    assert server.requests == [("real_train.txt", 0), ("real.zip", 0), ("real.zip", 100)]
    assert {*snapshot(tmp_path / "domainnet")} == {"real_train.txt", "real", "real/axe", "real/axe/1.jpg"}
    assert (tmp_path / "domainnet/real/axe/1.jpg").read_bytes() == picture(0)


def test_a_wrong_checksum_is_refused(server, tmp_path):
    server.files["real.zip"] = b"<html>"
    with pytest.raises(SystemExit, match="not the published"):
        server.fetch()
    assert {*snapshot(tmp_path / "domainnet")} == {"real_train.txt"}


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path):
    server.offer(zipped({"real/a.jpg": b"", "../escaped": b""}))
    with pytest.raises(SystemExit, match="outside its folder"):
        server.fetch()
    assert {*snapshot(tmp_path)} == {"domainnet", "domainnet/real_train.txt", "domainnet/real.zip"}


def test_domainnets_addresses_and_checksums_are_the_published_ones():
    lines = reference("data/domainnet_downloads.tsv").read_text().splitlines()
    for url, _, checksum in get_data.DOWNLOADS["domainnet"]:
        assert any(url in line and checksum.removeprefix("md5:") in line for line in lines), url
    assert len(get_data.DOWNLOADS["domainnet"]) == 18


def test_the_demo_world_never_overwrites_a_dataset(tmp_path):
    write(tmp_path / "domainnet" / "real_train.txt", "mine")
    with pytest.raises(SystemExit, match="not empty"):
        stage(0, "demo", "--out", tmp_path)
    assert {*snapshot(tmp_path)} == {"domainnet", "domainnet/real_train.txt"}
