"""Downloads into the user's cache. A URL is fetched again when it has changed, unless `#sha256=...` pins it.

A copy is named by its checksum, so a new version never replaces the one that a run began with.
"""

import base64
import hashlib
import http.client
import json
import os
import re
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes, urlsplit

from gptcli.config.urls import Url
from gptcli.errors import InputError, RunError, notes
from gptcli.storage import cache
from gptcli.storage.hashing import file_sha256
from gptcli.storage.network import cause_of, retrying, status_of

_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 1 << 16
_NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)
_ADVICE: dict[int | None, str] = {
    **dict.fromkeys((401, 403), "Its password or signature may be missing, wrong or out of date."),
    429: "Try again later.",
}

Response = http.client.HTTPResponse


def download(url: Url) -> Path:
    """The file with the URL's content, to which this pins the URL."""
    expected = _checksum_in(url)
    checksum, version = (expected, "") if expected else _last_download(url)
    copy = _intact_copy(url, checksum)
    if not (copy and expected):
        copy, checksum = _refreshed(url, copy, checksum, version)
    url.pin = f"sha256={checksum}"
    return copy


def _refreshed(url: Url, copy: Path | None, checksum: str, version: str) -> tuple[Path, str]:
    """The cached copy and its checksum, unless the server has another version to give."""
    if url.has_lost_its_secret:
        raise InputError(
            f"The cache has no copy of {url.name}, and the hidden part of that URL is never stored. "
            "Give the whole URL again."
        )
    try:
        response = retrying(lambda: _request(url, version if copy else ""), url.name)
    except _NETWORK_ERRORS as error:
        if copy is None:
            raise _failure(url, error) from None
        if status_of(error) != HTTPStatus.NOT_MODIFIED:
            date = time.strftime("%Y-%m-%d %H:%M", time.localtime(copy.stat().st_mtime))
            notes.warning(f"Could not download {url.name}: {cause_of(error)}. Using the copy of {date}.")
        return copy, checksum
    with response:
        if copy and version and version == _version_of(response):
            return copy, checksum
        notes.info(f"Downloading {url.name}")
        blocks = _blocks(url, response)
        try:
            fetched = _save(url, blocks, cache.private_folder("downloads"))
        except OSError as error:
            if copy and _sha256(blocks) == checksum:  # a cache that can only be read serves as well
                return copy, checksum
            raise RunError(cache.why_unwritable(error)) from None
    with suppress(OSError):  # without the record, the next start downloads it again
        cache.write_private(_record(url), json.dumps([fetched.name, _version_of(response)]).encode())
    return fetched, fetched.name


def _checksum_in(url: Url) -> str:
    checksum = url.pin.lower().removeprefix("sha256=")
    if url.pin and not re.fullmatch("[0-9a-f]{64}", checksum):
        raise InputError(f"{url}: a SHA-256 checksum has 64 hexadecimal digits.")
    return checksum


def _record(url: Url) -> Path:
    return cache.unversioned_download(url.address).with_suffix(".json")


def _last_download(url: Url) -> tuple[str, str]:
    """The checksum and the version of what the URL gave last. Both are empty if it was never fetched."""
    with suppress(OSError, ValueError, TypeError):
        checksum, version = map(str, json.loads(_record(url).read_bytes()))
        return checksum, version
    with suppress(OSError):
        return file_sha256(cache.unversioned_download(url.address)), ""
    return "", ""


def _intact_copy(url: Url, checksum: str) -> Path | None:
    for path in (cache.cache_folder() / "downloads" / checksum, cache.unversioned_download(url.address)):
        with suppress(OSError):
            if file_sha256(path) == checksum:
                return path
    return None


class _Login(urllib.request.BaseHandler):
    """Basic authentication for one server. A redirect to another server, or down to http, goes without."""

    def __init__(self, address: str, login: str) -> None:
        scheme, host = urlsplit(address)[:2]
        self._origins = {(scheme, host), ("https", host)}
        self._header = (
            "Basic " + base64.b64encode(unquote_to_bytes(login + ":" * (":" not in login))).decode()
        )

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if urlsplit(request.full_url)[:2] in self._origins:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request


def _request(url: Url, version: str) -> Response:
    address = url.address.replace(f"//{url.login}@", "//", 1) if url.login else url.address
    address = quote(os.fsencode(address), safe="%/:=&?~+!$,;'@()*[]")
    headers = {"User-Agent": "gptcli"} | ({"If-None-Match": version} if version.endswith('"') else {})
    opener = urllib.request.build_opener(*([_Login(address, url.login)] if url.login else []))
    return opener.open(urllib.request.Request(address, headers=headers), timeout=_TIMEOUT_SECONDS)


def _version_of(response: Response) -> str:
    """The ETag, or else the date and the size. Empty if the headers could stay the same through a change."""
    headers = response.headers
    if headers["ETag"]:
        return headers["ETag"]
    with suppress(ValueError, TypeError):
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        if age.total_seconds() > 1:  # a second write within the same second would get the same date
            return f"{headers['Last-Modified']}, {headers['Content-Length']} bytes"
    return ""


def _blocks(url: Url, response: Response) -> Iterator[bytes]:
    """The body. The network's failures are raised as `InputError`, so an `OSError` is the disk's."""
    # A sharing link or a login page, in place of the file. Some servers call any text HTML.
    may_be_page = response.headers.get_content_type() == "text/html"
    may_be_page &= not url.pin and not urlsplit(url.name).path.lower().endswith((".html", ".htm"))
    while True:
        try:
            block = response.read(_BLOCK_BYTES)
        except _NETWORK_ERRORS as error:
            raise _failure(url, error) from None
        if not block:
            break
        if may_be_page and re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", block):
            raise InputError(
                f"{url.name} gives a web page, not a file of data. Use the link to the raw file. "
                "To read the page's HTML as the text, save it and name that file."
            )
        may_be_page = False
        yield block
    if response.length:  # bytes promised and not sent
        raise InputError(f"Could not download {url.name}: the connection closed early. Try again.")


def _save(url: Url, blocks: Iterator[bytes], folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        partial = Path(staging, "partial")
        partial.touch(cache.PRIVATE)
        with partial.open("wb") as file:
            file.writelines(blocks)
        checksum = file_sha256(partial)
        if (expected := _checksum_in(url)) not in ("", checksum):
            raise InputError(
                f"{url.name} has the SHA-256 checksum {checksum}, not {expected}, so it has changed since "
                "it was pinned. It was not kept."
            )
        return partial.replace(folder / checksum)


def _sha256(blocks: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def _failure(url: Url, error: Exception) -> InputError:
    advice = _ADVICE.get(status_of(error), "Check the address, or give the path of a copy.")
    return InputError(f"Could not download {url.name}: {cause_of(error)}. {advice}")
