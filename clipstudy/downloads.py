"""Downloading files: several addresses for each, retries, resuming, and a check before a file is kept.

requests and urllib3 do the HTTP: redirects, proxies, certificates (from certifi) and repeating a failed request.
They do not continue a transfer that was cut in the middle, so this module does that.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import zipfile
import zlib
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath

import requests
import urllib3
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from clipstudy import cli, files
from clipstudy.cli import UserError

TRANSFERS = 10  # how often one address may cut a transfer before the next address is tried
TIMEOUT_SECONDS = 60  # a server that sends nothing for this long has cut the transfer


@dataclasses.dataclass(frozen=True)
class Download:
    """A file to download, and how to know that the right file arrived."""

    name: str  # the file's name on disk, and on a mirror
    addresses: Sequence[str]  # tried in this order
    checksum: str = ""  # such as "md5:f5dd...". A file without one must be a zip or JSON, and must have `holds`
    holds: str = ""  # a file or folder that the zip must hold, or a key that the JSON must have
    files_hash: str = ""  # for the zip of a repository: what `hash_files` must give for the folder `holds`
    megabytes: int = 0  # the approximate size, for a server that does not give it


class AddressFailed(Exception):
    """One address did not give the file. The text says why."""


class AnnouncedRetry(urllib3.Retry):
    """urllib3's rules for repeating a request, with a note, so that a long wait does not look like a hang."""

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        if response is not None:
            seconds = self.get_retry_after(response) or self.get_backoff_time()
            cli.note(f"the server is busy (HTTP {response.status}); trying again in {seconds:.0f} s")
        super().sleep(response)


RETRY = AnnouncedRetry(
    total=6,
    connect=2,  # a machine with no network should get its error soon
    read=2,
    other=1,  # such as a bad certificate
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=1,  # wait 0, 2, 4, 8 ... seconds, unless the server's Retry-After header says how long
    retry_after_max=600,
    raise_on_status=False,  # return the last response, so that its status gets into the error
)


def github_archive(repository: str, commit: str, folder: str, files_hash: str, megabytes: int) -> Download:
    """Describe the zip of a GitHub repository, "owner/name", at one commit.

    GitHub makes the zip on request, and does not promise the same bytes each time. So the zip has no checksum, and
    the files in its `folder` are checked instead.
    """
    name = f"{repository.split('/')[1]}-{commit}.zip"
    address = f"https://github.com/{repository}/archive/{commit}.zip"
    return Download(name, [address], holds=folder, files_hash=files_hash, megabytes=megabytes)


def get(download: Download, folder: Path, mirror: str | None) -> Path:
    """Return the checked file in `folder`, and download it first if it is missing or damaged.

    With `mirror`, the only address is <mirror>/<name>. So a copy of `folder` on any web server is a mirror.
    """
    target = folder / download.name
    with files.lock(folder / f".{download.name}.lock"):
        if target.exists():
            problem = find_problem(download, target)
            if not problem:
                return target
            cli.warn(f"{target} {problem}, so it is downloaded again")
            target.unlink()

        addresses = [f"{mirror.rstrip('/')}/{download.name}"] if mirror else download.addresses
        failures = []
        for address in addresses:
            try:
                get_from(address, download, target)
                return target
            except AddressFailed as failure:
                failures.append(f"{address}: {failure}")
                if address != addresses[-1]:
                    cli.note(f"{failures[-1]}. Trying the next address")
    raise UserError(
        f"cannot download {download.name}:{cli.listing(failures)}\n"
        "Run the command again to continue. Or name a server that has the file, with MIRROR=URL for Make or "
        f"--mirror URL for the script. Or download the file yourself, and save it as {target}"
    )


def get_from(address: str, download: Download, target: Path) -> None:
    """Download from one address. The file gets the name `target` only when it is complete and checked."""
    partial = target.with_name(f".{target.name}.download")
    for _ in range(TRANSFERS):
        try:
            resumed = transfer(address, download, partial)
        except requests.exceptions.SSLError as error:
            raise AddressFailed(
                f"{error}. If your network has its own root certificate, name its file in REQUESTS_CA_BUNDLE"
            ) from error
        except requests.RequestException as error:  # urllib3 has already repeated the request
            raise AddressFailed(str(error)) from error
        except urllib3.exceptions.HTTPError:  # raised while the response's body is read
            cli.note(f"the download of {download.name} was cut; trying again")
            continue

        problem = find_problem(download, partial)
        if not problem:
            partial.rename(target)
            return
        partial.unlink()
        # After a resumed transfer the error may be in the older part, so this address gets another try from the start.
        if not resumed:
            raise AddressFailed(f"the file that it sent {problem}")
    raise AddressFailed(f"the transfer was cut {TRANSFERS} times")


def transfer(address: str, download: Download, partial: Path) -> bool:
    """Write the rest of the file to `partial`. Return whether bytes from an earlier transfer were kept."""
    start = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"}  # the positions in a Range must be positions in the file itself
    if start:
        headers["Range"] = f"bytes={start}-"

    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        with session.get(address, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return True  # nothing is missing
            if not response.ok:
                raise AddressFailed(f"HTTP {response.status_code} {response.reason}")
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                start = 0  # this server sends only whole files, as GitHub does for its archives

            remaining = response.raw.length_remaining  # None if the server does not give the size
            total = start + remaining if remaining else download.megabytes * 10**6
            size = f" ({tqdm.format_sizeof(total, 'B')})" if total else ""
            cli.note(f"downloading {download.name}{size}")
            with (
                open(partial, "ab" if start else "wb") as file,
                cli.progress(None, download.name[:30], total=total, initial=start, unit="B", unit_scale=True) as bar,
            ):
                for block in response.raw.stream(2**16, decode_content=False):
                    bar.update(file.write(block))
    return start > 0


def find_problem(download: Download, path: Path) -> str | None:
    """Say what is wrong with a downloaded file, such as being an error page, or return None if nothing is."""
    if download.checksum:
        algorithm, expected = download.checksum.split(":")
        with open(path, "rb") as file:
            found = hashlib.file_digest(file, algorithm).hexdigest()
        return None if found == expected else f"has the {algorithm} checksum {found}, not the published {expected}"

    if download.name.endswith(".zip"):
        try:
            with zipfile.ZipFile(path) as archive:
                if download.files_hash:
                    is_right = hash_files(archive, download.holds) == download.files_hash
                    return None if is_right else f"does not hold the expected files in {download.holds}/"
                if damaged := archive.testzip():  # a zip has a checksum for each file in it
                    return f"has a damaged copy of {damaged}"
                names = {part for member in archive.namelist() for part in PurePosixPath(member).parts}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError):  # a damaged index can lead to a failed seek
            return "is not a complete zip file"
    else:
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            return "is not JSON"
        names = set(content) if isinstance(content, dict) else set()
    return None if download.holds in names else f"does not hold {download.holds!r}"


def hash_files(archive: zipfile.ZipFile, folder: str) -> str:
    """Hash the paths and contents of the files in one folder of a repository's zip. Their compression is ignored."""
    summary = hashlib.sha256()
    for member in sorted(archive.namelist()):
        path = member.partition("/")[2]  # without the zip's top folder
        if path.startswith(f"{folder}/") and not path.endswith("/"):
            summary.update(f"{path} {hashlib.sha256(archive.read(member)).hexdigest()}\n".encode())
    return summary.hexdigest()


def unzip(archive: Path, target: Path) -> None:
    """Take the file or folder that has `target`'s name out of a zip, and put it at `target`."""
    with files.scratch_beside(target) as scratch, zipfile.ZipFile(archive) as zipped:
        for member in cli.progress(zipped.infolist(), f"unpacking {archive.name}", unit=" files"):
            zipped.extract(member, scratch)  # zipfile keeps every member inside that folder
        found = next(scratch.rglob(target.name), None)
        if not found:
            raise UserError(f"{archive} does not hold {target.name}: delete it and run the command again")
        found.rename(target)


def read_from_repository(archive: zipfile.ZipFile, path: str) -> bytes:
    """Read a file from the zip of a GitHub repository, in which everything lies in one top folder."""
    top_folder = archive.namelist()[0].partition("/")[0]
    try:
        return archive.read(f"{top_folder}/{path}")
    except KeyError:
        raise UserError(f"{archive.filename} does not hold {path}") from None
