"""Downloads, against a server on the loopback interface, and the demo world's guard."""

import gzip
import hashlib
import http.server
import io
import json
import threading
import zipfile

import numpy as np
import pytest
from helpers import STAGES, picture, reference, snapshot, stage, write
from PIL import Image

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
        start = start if self.server.ranges else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        self.wfile.write(data[start : self.server.cut])


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.cut, url = [], None, f"http://127.0.0.1:{server.server_port}"

        server.ranges = True

        def offer(archive):
            server.files = {"real_train.txt": b"real/axe/1.jpg 0\n", "real.zip": archive}
            sums = {name: f"md5:{hashlib.md5(data).hexdigest()}" for name, data in server.files.items()}
            listed = {f"{url}/{name}": checksum for name, checksum in sums.items()}
            monkeypatch.setattr(get_data, "DOWNLOADS", {"domainnet": listed})

        server.offer, server.fetch = offer, lambda: stage(0, "domainnet", "--out", tmp_path)
        offer(zipped({"real/axe/1.jpg": picture(0)}))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_continues_and_nothing_is_repeated(ranges, server, tmp_path):
    server.cut, server.ranges = 100, ranges
    with pytest.raises(SystemExit, match="closed early"):
        server.fetch()
    server.cut = None
    server.fetch()
    server.fetch()
    assert server.requests == [("real_train.txt", 0), ("real.zip", 0), ("real.zip", 100)]
    assert {*snapshot(tmp_path / "domainnet")} == {"real_train.txt", "real/axe/1.jpg"}
    assert (tmp_path / "domainnet/real/axe/1.jpg").read_bytes() == picture(0)


def test_a_wrong_checksum_is_refused(server, tmp_path):
    server.files["real.zip"] = b"<html>"
    with pytest.raises(SystemExit, match="not the published"):
        server.fetch()
    assert {*snapshot(tmp_path / "domainnet")} == {"real_train.txt"}


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path):
    server.offer(zipped({"real/a.jpg": b"", "../escaped": b""}))
    server.fetch()
    assert {*snapshot(tmp_path)} == {"domainnet/real_train.txt", "domainnet/real/a.jpg"}


@pytest.mark.parametrize("archive", [b"<html>", zipped({"other/a.jpg": b""})], ids=["no zip", "another"])
def test_a_wrong_archive_leaves_no_folder(archive, server, tmp_path):
    server.offer(archive)
    with pytest.raises(SystemExit, match="real.zip is damaged, or does not hold real"):
        server.fetch()
    assert not (tmp_path / "domainnet/real").exists()


def test_imagenet_captions_come_from_a_mirror_and_out_of_their_zip(server, tmp_path, monkeypatch):
    server.files["imagenet_captions.zip"] = zipped({"imagenet_captions.json": b"[]"})
    monkeypatch.setitem(get_data.DOWNLOADS, "imagenet-captions", {"elsewhere/imagenet_captions.zip": ""})
    stage(0, "imagenet-captions", "--out", tmp_path, "--mirror", f"http://127.0.0.1:{server.server_port}/")
    assert {*snapshot(tmp_path)} == {"imagenet-captions/imagenet_captions.json"}


def test_domainnet64_has_the_lists_and_their_images_at_64_px(server, tmp_path):
    stage(0, "domainnet64", "--out", tmp_path)
    assert {*snapshot(tmp_path / "domainnet64")} == {"real_train.txt", "real/axe/1.jpg"}
    with Image.open(tmp_path / "domainnet64/real/axe/1.jpg") as image:
        assert image.size == (64, 64)


def test_domainnets_addresses_and_checksums_are_the_published_ones():
    lines = reference("data/domainnet_downloads.tsv").read_text().splitlines()
    for url, checksum in get_data.DOWNLOADS["domainnet"].items():
        assert any(url in line and checksum.removeprefix("md5:") in line for line in lines), url
    assert len(get_data.DOWNLOADS["domainnet"]) == 18


def test_the_demo_world_never_overwrites_a_dataset(tmp_path):
    write(tmp_path / "domainnet" / "real_train.txt", "mine")
    with pytest.raises(SystemExit, match="not empty"):
        stage(0, "demo", "--out", tmp_path)
    assert {*snapshot(tmp_path)} == {"domainnet/real_train.txt"}


def test_styles_is_built_from_its_sources_and_other_pixels_are_reported(server, tmp_path, monkeypatch, capsys):
    class Cifar:
        url, tgz_md5 = "elsewhere/cifar.tar.gz", hashlib.md5(b"photos").hexdigest()
        data = np.arange(4, dtype=np.uint8).repeat(32 * 32 * 3).reshape(4, 32, 32, 3)[[0, 1, 1, 3]]
        targets, class_to_idx = [0, 0, 0, 1], {"pear": 0, "bus": 1}

        def __init__(self, *_, **__):
            pass

    write(tmp_path / "styles.tsv", "class\tphoto\tdoodle\tclipart\ticon\nfruit\tpear\tapple\tset:red\tset:black\n")
    bar = '<rect x="2" y="2" width="8" height="4" fill="{}"/>'
    server.files = {
        "cifar.tar.gz": b"photos",
        "apple.ndjson.gz": gzip.compress(json.dumps([0] * 783 + [1]).encode()),
        "set.json": json.dumps({"icons": {name: {"body": bar.format(name)} for name in ("red", "black")}}).encode(),
    }
    monkeypatch.setattr(get_data, "CIFAR100", Cifar)
    monkeypatch.setattr(get_data, "__file__", str(tmp_path / "00_get_data.py"))
    stage(0, "styles", "--out", tmp_path, "--mirror", f"http://127.0.0.1:{server.server_port}")

    images = {
        name: np.array(Image.open(tmp_path / "styles" / name))
        for name in snapshot(tmp_path / "styles")
        if ".png" in name
    }
    assert sorted(image.max() for name, image in images.items() if name.startswith("photo/fruit")) == [0, 1]
    assert (images["doodle/fruit/000.png"] == 0).all(2).sum() == 58 * 58  # its one dot fills the page
    assert (images["clipart/fruit/000.png"] == (255, 0, 0)).all(2).sum() == pytest.approx(58 * 29, rel=0.05)
    assert images["icon/fruit/000.png"].shape == (64, 64, 3) and "not the recorded" in capsys.readouterr().err
