"""Finding the files that a Hub dataset's URL names: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import re
from pathlib import Path
from urllib.parse import unquote

from gptcli.config.urls import Url
from gptcli.errors import InputError
from gptcli.storage import hub

_ADDRESS = re.compile(
    r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)


class HubDataset:
    """The files of one commit of a dataset. Its URL is then pinned to that commit."""

    def __init__(self, url: Url) -> None:
        if not (address := _ADDRESS.fullmatch(url.name)):
            raise InputError(f"{url} should have the form hf://datasets/OWNER/NAME, or that and a path.")
        self._repository = address[1]
        self.path = (address[3] or "").strip("/")
        revision = url.pin.removeprefix("commit=") or unquote(address[2] or "") or None
        self._commit, names = hub.list_dataset(self._repository, revision)
        url.pin = f"commit={self._commit}"
        # The files at or below the path, relative to it. A path that is a file has an empty name.
        folder = f"{self.path}/".lstrip("/")
        self.names = sorted(name[len(folder) :] for name in names if f"{name}/".startswith(folder))
        if not self.names:
            tops = sorted({name.partition("/")[0] for name in names})
            raise InputError(f"There is nothing at {url.name}. The dataset has: {', '.join(tops[:20])}.")

    def fetch(self, name: str) -> Path:
        file = f"{self.path}/{name}".strip("/")
        return hub.download(self._repository, [file], "dataset", self._commit) / file.rpartition("/")[2]
