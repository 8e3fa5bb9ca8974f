"""Datasets on the Hugging Face Hub, `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, through its own client."""

import hashlib
import json
import re
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from gptcli.config.urls import Url
from gptcli.errors import InputError, notes
from gptcli.storage import cache
from gptcli.storage.network import cause_of, retrying, status_of
from gptcli.tokenizer.hub import PATIENCE, explained

_ADDRESS = re.compile(
    r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)

Listing = tuple[str, list[str]]  # a commit, and the names of its files


class HubDataset:
    """The files of one commit, to which this pins the URL."""

    def __init__(self, url: Url) -> None:
        if not (address := _ADDRESS.fullmatch(url.name)):
            raise InputError(f"{url} should have the form hf://datasets/OWNER/NAME, or that and a path.")
        self._location, self._repository = url.name, address[1]
        self.path = (address[3] or "").strip("/")
        revision = url.pin.removeprefix("commit=") or unquote(address[2] or "") or None
        with explained(self._repository, self._location):
            self._commit, names = self._listing(revision)
        url.pin = f"commit={self._commit}"
        # Those at or below the path, relative to it. If it is a file, its name is empty.
        folder = f"{self.path}/".lstrip("/")
        self.names = sorted(name[len(folder) :] for name in names if f"{name}/".startswith(folder))
        if not self.names:
            tops = sorted({name.partition("/")[0] for name in names})
            raise InputError(f"There is nothing at {url.name}. The dataset has: {', '.join(tops[:20])}.")

    def fetch(self, name: str) -> Path:
        """All files come from one commit, which also lets the client use its cache without asking."""
        from huggingface_hub import hf_hub_download

        file = f"{self.path}/{name}".strip("/")
        with explained(self._repository, self._location):
            return Path(hf_hub_download(self._repository, file, repo_type="dataset", revision=self._commit))

    def _listing(self, revision: str | None) -> Listing:
        """A listing is remembered, since the Hub's cache may hold only some of the files."""
        from huggingface_hub import dataset_info

        remembered = None
        with suppress(OSError, ValueError):
            commit, names = json.loads(self._record(revision).read_bytes())
            remembered = commit, names
        if remembered and remembered[0] == revision:  # a commit never changes
            return remembered
        try:
            info = retrying(
                lambda: dataset_info(self._repository, revision=revision, timeout=PATIENCE), self._location
            )
        except Exception as error:
            if remembered is None or status_of(error) in (401, 403, 404):
                raise
            date = time.strftime("%Y-%m-%d %H:%M", time.localtime(self._record(revision).stat().st_mtime))
            notes.warning(f"Could not check {self._location}: {cause_of(error)}. Using the copy of {date}.")
            listing, revisions = remembered, [remembered[0]]
        else:
            listing = str(info.sha), [file.rfilename for file in info.siblings or []]
            revisions = [revision, info.sha]
        for known_as in revisions:
            with suppress(OSError):
                cache.write_private(self._record(known_as), json.dumps(listing).encode())
        return listing

    def _record(self, revision: str | None) -> Path:
        key = hashlib.sha256(f"{self._repository}@{revision}".encode(errors="replace")).hexdigest()
        return cache.cache_folder() / "downloads" / f"{key}.json"
