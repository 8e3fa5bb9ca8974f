"""Downloading a URL into the cache. It is fetched again when it has changed, unless `#sha256=...` pins it.

A copy is named by its checksum, so a new version never replaces the one that a run began with.
"""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
import urllib3

from gptcli.config.urls import Url
from gptcli.errors import InputError, RunError, notes
from gptcli.storage import cache
from gptcli.storage.hashing import file_sha256
from gptcli.storage.network import cause_of, retrying, status_of

_TIMEOUT_SECONDS = 30
_HEADERS = {"User-Agent": "gptcli", "Accept-Encoding": "identity"}  # a pin is of the file's own bytes
_ADVICE: dict[int | None, str] = {
    **dict.fromkeys((401, 403), "Its password or signature may be missing, wrong or out of date."),
    429: "Try again later.",
}


def download(url: Url) -> Path:
    """The cached file with the URL's content. The URL is then pinned to that content."""
    pinned = url.pin.lower().removeprefix("sha256=")
    if url.pin and not re.fullmatch("[0-9a-f]{64}", pinned):
        raise InputError(f"{url}: a SHA-256 checksum has 64 hexadecimal digits.")
    checksum, version = (pinned, "") if pinned else _last_download(url)
    copy = _intact_copy(url, checksum)
    if not (copy and pinned) and (fetched := _fetch_if_changed(url, copy, version, pinned)):
        copy, checksum = fetched, fetched.name
    assert copy is not None
    url.pin = f"sha256={checksum}"
    return copy


def _fetch_if_changed(url: Url, copy: Path | None, version: str, pinned: str) -> Path | None:
    """A new copy, or None if `copy` is current or the server does not give the file."""
    if url.has_lost_its_secret:
        raise InputError(
            f"The cache has no copy of {url.name}, and the hidden part of that URL is never stored. "
            "Give the whole URL again."
        )
    try:
        response = retrying(lambda: _request(url), url.name)
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        if copy is None:
            raise _failure(url, error) from None  # the error's own text quotes the URL, with its secret
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(copy.stat().st_mtime))
        notes.warning(f"Could not download {url.name}: {cause_of(error)}. Using the copy of {date}.")
        return None
    with response:
        if copy and version and version == _version_of(response):
            return None
        notes.info(f"Downloading {url.name}")
        try:
            fetched = _save(url, response, pinned)
        except urllib3.exceptions.HTTPError as error:
            raise _failure(url, error) from None
        except OSError as error:
            raise RunError(cache.why_unwritable(error)) from None
    cache.write_file(_record(url), json.dumps([fetched.name, _version_of(response)]).encode())
    return fetched


class _Session(requests.Session):
    """A session that keeps a password from other servers, and adds none from ~/.netrc after a redirect."""

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)


def _request(url: Url) -> requests.Response:
    """A response whose body is still unread."""
    user, _, password = map(unquote_to_bytes, url.login.partition(":"))
    address = url.address.replace(f"//{url.login}@", "//", 1)
    # With no `auth` at all, requests would send the default login of ~/.netrc to any server.
    login = requests.auth.HTTPBasicAuth(user, password) if url.login else lambda request: request
    with _Session() as session:
        response = session.get(address, headers=_HEADERS, auth=login, timeout=_TIMEOUT_SECONDS, stream=True)
    response.raise_for_status()
    return response


def _save(url: Url, response: requests.Response, pinned: str) -> Path:
    unnamed = cache.entry_path("downloads", os.urandom(16))
    with cache.locked(unnamed), cache.staged(unnamed) as partial:
        partial.touch(cache.PRIVATE)
        with partial.open("wb") as file:
            file.write(opening := response.raw.read(1024))
            if not pinned and _is_web_page(url, response, opening):
                raise InputError(
                    f"{url.name} gives a web page, not a file of data. Use the link to the raw file. "
                    "To read the page's HTML as the text, save it and name that file."
                )
            shutil.copyfileobj(response.raw, file)
        checksum = file_sha256(partial)
        if pinned not in ("", checksum):
            raise InputError(
                f"{url.name} has the SHA-256 checksum {checksum}, not {pinned}, so it has changed since "
                "it was pinned. It was not kept."
            )
        return partial.replace(partial.with_name(checksum))


def _is_web_page(url: Url, response: requests.Response, opening: bytes) -> bool:
    """Whether a sharing or login page came in place of the file. Some servers call any text HTML."""
    return (
        response.headers.get("Content-Type", "").lower().startswith("text/html")
        and not urlsplit(url.name).path.lower().endswith((".html", ".htm"))
        and bool(re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", opening))
    )


def _version_of(response: requests.Response) -> str:
    """The ETag, or else the date and the size. Empty if the headers could stay the same through a change."""
    headers = response.headers
    if headers.get("ETag"):
        return headers["ETag"]
    with suppress(KeyError, ValueError, TypeError):
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        if age.total_seconds() > 1:  # a second write within the same second would get the same date
            return f"{headers['Last-Modified']}, {headers.get('Content-Length')} bytes"
    return ""


def _last_download(url: Url) -> tuple[str, str]:
    """The checksum and the version of the URL's latest copy. Both are empty if it was never fetched."""
    with suppress(OSError, ValueError, TypeError):
        checksum, version = map(str, json.loads(_record(url).read_bytes()))
        return checksum, version
    with suppress(OSError):
        return file_sha256(_unversioned_copy(url)), ""
    return "", ""


def _intact_copy(url: Url, checksum: str) -> Path | None:
    for path in (cache.cache_folder() / "downloads" / checksum, _unversioned_copy(url)):
        with suppress(OSError):
            if file_sha256(path) == checksum:
                return path
    return None


def _unversioned_copy(url: Url) -> Path:
    """The one copy of a URL that gptcli 0.1 kept. Its runs still need it."""
    return cache.entry_path("downloads", url.address)


def _record(url: Url) -> Path:
    return _unversioned_copy(url).with_suffix(".json")


def _failure(url: Url, error: Exception) -> InputError:
    advice = _ADVICE.get(status_of(error), "Check the address, or give the path of a copy.")
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return InputError(f"Could not download {url.name}: the connection closed early. Try again.")
    return InputError(f"Could not download {url.name}: {cause_of(error)}. {advice}")
