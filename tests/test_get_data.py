"""Stage 00: downloads, against a server on the loopback interface, and the datasets that are built from them."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import json
import pickle
import shutil
import ssl
import subprocess
import threading
import types
import zipfile

import certifi
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import urllib3
from helpers import CLASSES, STAGES, domains_args, picture, reference, snapshot, stage, write, write_tar
from PIL import Image

from clipstudy import downloads
from clipstudy.cli import UserError
from clipstudy.downloads import Download
from clipstudy.manifests import Manifest

get_data = STAGES[0]
DATA = bytes(range(256)) * 4
ERROR_PAGE = b"<html>Please sign in</html>"


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def md5(data):
    return hashlib.md5(data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`. Each request first takes one of `server.faults`: a status, or "cut" after 100 bytes."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        name = self.path[1:]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((name, start))
        fault = self.server.faults.pop(0) if self.server.faults else None
        data = self.server.files.get(name)
        if self.server.like_github:  # no ranges and no Content-Length
            start = 0

        if data is None:
            self.answer(404, {"Content-Length": 0})
        elif isinstance(fault, int):
            self.answer(fault, {"Retry-After": 7, "Content-Length": 0})
        elif start >= len(data):
            self.answer(416, {"Content-Length": 0})
        elif self.server.like_github:
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)
            self.answer(200, {"Transfer-Encoding": "chunked"}, body[:100] if fault else body)
        else:
            body = data[start:]
            self.answer(206 if start else 200, {"Content-Length": len(body)}, body[:100] if fault else body)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Connection": "close"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"data.bin": DATA}
        server.faults = []
        server.requests = []
        server.waits = []
        server.like_github = False
        clock = types.SimpleNamespace(sleep=server.waits.append)
        monkeypatch.setattr(urllib3.util.retry, "time", clock)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def get(server, folder, *names):
    """Download data.bin, from these names on the server."""
    addresses = [f"{server.url}/{name}" for name in names or ["data.bin"]]
    return downloads.get(Download("data.bin", addresses, f"md5:{md5(DATA)}"), folder, None).read_bytes()


# ---- One file ----


@pytest.mark.parametrize("like_github", [False, True])
def test_a_busy_server_is_waited_for_and_a_cut_transfer_continues(like_github, server, tmp_path, capsys):
    server.like_github = like_github
    server.faults = [429, "cut", 503, "cut"]
    assert get(server, tmp_path) == DATA
    assert server.waits == [7, 7]
    assert len(server.requests) == 5
    output = capsys.readouterr().out
    assert "note: the server is busy (HTTP 429); trying again in 7 s" in output
    if not like_github:
        assert [start for _, start in server.requests] == [0, 0, 100, 100, 200]
        assert "note: downloading data.bin (1.02kB)" in output

    assert get(server, tmp_path) == DATA
    assert len(server.requests) == 5
    assert {*snapshot(tmp_path)} == {"data.bin"}


@pytest.mark.parametrize(("fault", "requests", "cause"), [(429, 7, "HTTP 429"), ("cut", 10, "cut 10 times")])
def test_retries_end_with_an_error_that_names_the_mirror_variable(fault, requests, cause, server, tmp_path):
    server.faults = [fault] * 50
    with pytest.raises(UserError, match=f"(?s){cause}.*MIRROR=URL"):
        get(server, tmp_path)
    assert len(server.requests) == requests

    server.faults = []
    assert get(server, tmp_path) == DATA
    assert server.requests[-1][1] == (1000 if fault == "cut" else 0)


def test_addresses_are_tried_in_turn_and_each_failure_is_named(server, tmp_path):
    server.files["page"] = ERROR_PAGE
    with pytest.raises(UserError, match="(?s)gone: HTTP 404.*page: .*not the published"):
        get(server, tmp_path, "gone", "page")
    assert not snapshot(tmp_path)

    server.requests.clear()
    assert get(server, tmp_path, "gone", "page", "data.bin", "unused") == DATA
    assert [name for name, _ in server.requests] == ["gone", "page", "data.bin"]


@pytest.mark.parametrize(
    ("name", "content", "starts"),
    [
        (".data.bin.download", DATA, [1024]),
        (".data.bin.download", b"x" * 50, [50, 0]),
        (".data.bin.download", b"x" * 2000, [2000, 0]),
        ("data.bin", ERROR_PAGE, [0]),
    ],
    ids=["complete", "wrong start", "too long", "damaged"],
)
def test_what_an_earlier_command_left_is_checked(name, content, starts, server, tmp_path):
    write(tmp_path / name, content)
    assert get(server, tmp_path) == DATA
    assert [start for _, start in server.requests] == starts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", ERROR_PAGE),
        ("a.json", b'{"message": "rate limit"}'),
        ("a.zip", ERROR_PAGE),
        ("a.zip", zipped({"other": b""})),
        ("a.zip", zipped({"train": b"right"}).replace(b"right", b"wrong")),
    ],
    ids=["page as JSON", "other JSON", "page as zip", "other zip", "damaged zip"],
)
def test_a_file_without_a_checksum_is_kept_only_if_it_parses(name, content, server, tmp_path):
    server.files[name] = content
    with pytest.raises(UserError, match="the file that it sent"):
        downloads.get(Download(name, [], holds="train"), tmp_path, server.url)
    assert not snapshot(tmp_path)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_certificates_come_from_certifi_and_are_checked(server, tmp_path, monkeypatch):
    """python.org's Python for the Mac has no root certificates of its own."""
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = server.get_request

    def accept_with_tls():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    server.get_request = accept_with_tls
    server.url = server.url.replace("http:", "https:")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED.*REQUESTS_CA_BUNDLE"):
        get(server, tmp_path)

    # Only certifi's file changes, and the system's certificates do not.
    assert certifi.where() == downloads.requests.adapters.DEFAULT_CA_BUNDLE_PATH
    monkeypatch.setattr(downloads.requests.adapters, "DEFAULT_CA_BUNDLE_PATH", str(certificate))
    assert get(server, tmp_path) == DATA


# ---- The paper's datasets ----


def offer_domainnet(server, monkeypatch, members):
    server.files = {"real_train.txt": b"real/axe/1.jpg 0\n", "real.zip": zipped(members)}
    listed = [Download(name, [f"{server.url}/{name}"], f"md5:{md5(data)}") for name, data in server.files.items()]
    monkeypatch.setitem(get_data.DOWNLOADS, "domainnet", listed)


def test_domainnet_is_unpacked_scaled_down_and_not_fetched_twice(server, tmp_path, monkeypatch):
    offer_domainnet(server, monkeypatch, {"real/axe/1.jpg": picture(0)})
    stage(0, "domainnet64", "--out", tmp_path)
    assert {*snapshot(tmp_path / "paper-sources")} == {"real_train.txt", "real.zip"}
    for folder in ("domainnet", "domainnet64"):
        assert {*snapshot(tmp_path / folder)} == {"real_train.txt", "real/axe/1.jpg"}
    assert (tmp_path / "domainnet/real/axe/1.jpg").read_bytes() == picture(0)
    with Image.open(tmp_path / "domainnet64/real/axe/1.jpg") as image:
        assert image.size == (64, 64)

    shutil.rmtree(tmp_path / "paper-sources")
    stage(0, "domainnet", "--out", tmp_path)
    assert len(server.requests) == 2


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path, monkeypatch):
    offer_domainnet(server, monkeypatch, {"real/a.jpg": b"", "../escaped": b""})
    stage(0, "domainnet", "--out", tmp_path)
    unpacked = {name for name in snapshot(tmp_path) if not name.startswith("paper-sources")}
    assert unpacked == {"domainnet/real_train.txt", "domainnet/real/a.jpg"}


def test_a_wrong_archive_leaves_no_folder(server, tmp_path, monkeypatch):
    offer_domainnet(server, monkeypatch, {"other/a.jpg": b""})
    with pytest.raises(SystemExit, match="real.zip does not hold real"):
        stage(0, "domainnet", "--out", tmp_path)
    assert {*snapshot(tmp_path / "domainnet")} == {"real_train.txt"}


def test_error_pages_that_were_kept_as_imagenet_captions_are_replaced(server, tmp_path):
    split = "imagenet_captions_train_val_split.json"
    server.files = {"imagenet_captions.zip": zipped({"imagenet_captions.json": b"[]"}), split: b'{"train": []}'}
    folder = tmp_path / "imagenet-captions"
    for name in server.files:
        write(folder / name, ERROR_PAGE)
    write(folder / "in_to_dn_mapping.json", "{}")

    stage(0, "imagenet-captions", "--out", tmp_path, "--mirror", f"{server.url}/")
    found = {name: (folder / name).read_bytes() for name in snapshot(folder)}
    assert found == {"imagenet_captions.json": b"[]", split: b'{"train": []}', "in_to_dn_mapping.json": b"{}"}


def test_domainnets_addresses_and_checksums_are_the_published_ones():
    rows = [line.split("\t") for line in reference("data/domainnet_downloads.tsv").read_text().splitlines()[1:]]
    ours = {(*download.addresses, download.checksum) for download in get_data.DOWNLOADS["domainnet"]}
    assert ours == {(url, f"md5:{checksum}") for url, _, checksum in rows}


def test_a_mirror_that_is_a_folder_is_refused_with_advice(tmp_path):
    with pytest.raises(SystemExit, match="must start with http.*copy them into styles-sources"):
        stage(0, "styles", "--out", tmp_path, "--mirror", tmp_path)


# ---- Styles ----


def offer_styles(server, folder, monkeypatch):
    """Serve the three sources in their real forms, with one class in them."""
    pixels = np.array([0, 1, 1, 3], np.uint8).repeat(3072).reshape(4, 3072)
    images = pickle.dumps({"data": pixels, "fine_labels": [0, 0, 0, 1]})
    meta = pickle.dumps({"fine_label_names": ["pear", "bus"]})
    members = {"train": images, "test": images, "meta": meta}
    write_tar(folder / "cifar.tar", {f"cifar-100-python/{name}": data for name, data in members.items()})
    cifar = gzip.compress((folder / "cifar.tar").read_bytes())
    monkeypatch.setattr(get_data.CIFAR100, "train_list", [["train", md5(images)]])
    monkeypatch.setattr(get_data.CIFAR100, "test_list", [["test", md5(images)]])
    monkeypatch.setitem(get_data.CIFAR100.meta, "md5", md5(meta))
    monkeypatch.setattr(get_data, "CIFAR_ARCHIVE", Download("cifar-100-python.tar.gz", [], f"md5:{md5(cifar)}"))

    doodle = gzip.compress(json.dumps([0] * 783 + [1]).encode())
    bar = '<rect x="2" y="2" width="8" height="4" fill="{}"/>'
    icons = json.dumps({"icons": {name: {"body": bar.format(name)} for name in ("red", "black")}})
    server.files = {
        "cifar-100-python.tar.gz": cifar,
        get_data.DOODLE_ARCHIVE.name: zipped({"repo-abc/": "", "repo-abc/src/drawings/red apple.ndjson.gz": doodle}),
        get_data.ICON_ARCHIVE.name: zipped({"repo-abc/": "", "repo-abc/json/set.json": icons}),
    }
    for name in ("DOODLE_ARCHIVE", "ICON_ARCHIVE"):
        download = getattr(get_data, name)
        files_hash = downloads.hash_files(zipfile.ZipFile(io.BytesIO(server.files[download.name])), download.holds)
        monkeypatch.setattr(get_data, name, dataclasses.replace(download, files_hash=files_hash))
    table = "class\tphoto\tdoodle\tclipart\ticon\nfruit\tpear\tred apple\tset:red\tset:black\n"
    monkeypatch.setattr(get_data, "STYLES_TABLE", write(folder / "styles.tsv", table))


def test_styles_is_built_from_three_requests_and_other_pixels_are_reported(server, tmp_path, monkeypatch, capsys):
    offer_styles(server, tmp_path, monkeypatch)
    stage(0, "styles", "--out", tmp_path, "--mirror", server.url)
    assert len(server.requests) == 3

    styles = tmp_path / "styles"
    images = {name: np.array(Image.open(styles / name)) for name in snapshot(styles) if name.endswith(".png")}
    assert sorted(image.max() for name, image in images.items() if name.startswith("photo/fruit")) == [0, 1]
    assert (images["doodle/fruit/000.png"] == 0).all(2).sum() == 58 * 58  # its one dot fills the page
    assert (images["clipart/fruit/000.png"] == (255, 0, 0)).all(2).sum() == pytest.approx(58 * 29, rel=0.05)
    assert images["icon/fruit/000.png"].shape == (64, 64, 3)
    assert "not the recorded" in capsys.readouterr().err
    assert "These images differ" in (styles / "NOTICE.txt").read_text()


def test_an_archive_with_other_icons_is_refused_and_one_that_is_only_packed_anew_is_not(server, tmp_path, monkeypatch):
    offer_styles(server, tmp_path, monkeypatch)
    name = get_data.ICON_ARCHIVE.name
    icons = zipfile.ZipFile(io.BytesIO(server.files[name])).read("repo-abc/json/set.json")
    server.files[name] = zipped({"repo-abc/json/set.json": icons.replace(b"rect", b"line")})
    with pytest.raises(SystemExit, match="does not hold the expected files in json/"):
        stage(0, "styles", "--out", tmp_path, "--mirror", server.url)
    assert not (tmp_path / "styles").exists() and not (tmp_path / "styles-sources" / name).exists()

    server.files[name] = zipped({"other-top/README": "", "other-top/json/": "", "other-top/json/set.json": icons})
    stage(0, "styles", "--out", tmp_path, "--mirror", server.url)
    assert (tmp_path / "styles/icon/fruit/000.png").exists()


def test_a_served_copy_of_the_downloads_is_a_mirror(server, tmp_path, monkeypatch):
    offer_styles(server, tmp_path, monkeypatch)
    stage(0, "styles", "--out", tmp_path / "first", "--mirror", server.url)
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "first/styles-sources").iterdir()}
    stage(0, "styles", "--out", tmp_path / "second", "--mirror", server.url)
    assert snapshot(tmp_path / "second") == snapshot(tmp_path / "first")


# ---- Parquet and the demo world ----


def test_parquet_in_which_one_domain_has_no_validation_rows_is_read(world, tmp_path):
    rows = []
    for path in sorted((world / "tree").glob("*/*/[012].jpg")):
        domain, label = path.parts[-3:-1]
        split = ["train", "test", "val"][int(path.stem)]
        if (domain, split) != ("sketch", "val"):
            image = {"bytes": path.read_bytes(), "path": path.name}
            rows.append({"image": image, "domain": domain, "label": label, "split": split})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "all.parquet")

    stage(0, "parquet", "--source", tmp_path / "all.parquet", "--out", tmp_path / "data")
    stage(1, *domains_args(tmp_path / "data", tmp_path / "work"))
    assert all(path.stat().st_size for path in (tmp_path / "data").glob("*.txt"))
    assert len(Manifest(tmp_path / "work", "domains")) == 3 * len(CLASSES) * 2  # validation images are left out


def test_the_demo_world_never_overwrites_a_dataset(tmp_path):
    write(tmp_path / "domainnet" / "real_train.txt", "mine")
    with pytest.raises(SystemExit, match="not empty"):
        stage(0, "demo", "--out", tmp_path)
    assert {*snapshot(tmp_path)} == {"domainnet/real_train.txt"}
