"""The Hugging Face Hub: listing and downloading the files of models and datasets, through its own client."""

import errno
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gptcli.errors import GptcliError, InputError, RunError, notes
from gptcli.storage import cache
from gptcli.storage.network import cause_of, retrying, status_of

_TIMEOUT_SECONDS = 10

Listing = tuple[str, list[str]]  # a commit, and the names of its files


def cached_folder(model_id: str) -> Path | None:
    """The folder in which the Hub's cache keeps whatever files it has of this model.

    This follows the cache's documented layout, since importing the Hub's client would delay every start.
    """
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{model_id.replace('/', '--')}")
    try:
        commit = (repository / "refs" / "main").read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return None
    return repository / "snapshots" / commit


def list_files(model_id: str) -> list[str]:
    with _explaining_errors(model_id, "model"):
        return _request_listing(model_id, "model")[1]


def list_dataset(repository: str, revision: str | None) -> Listing:
    """A dataset's listing. It is remembered for offline use, as the Hub's cache may lack some files."""

    def entry(revision: str | None) -> Path:
        return cache.entry_path("downloads", f"{repository}@{revision}").with_suffix(".json")

    listing = None
    with suppress(OSError, ValueError):  # earlier releases wrote it without a checksum
        commit, names = json.loads(cache.read_value(entry(revision)) or entry(revision).read_bytes())
        listing = commit, names
    if listing and listing[0] == revision:  # a commit never changes
        return listing
    with _explaining_errors(repository, "dataset"):
        try:
            listing = _request_listing(repository, "dataset", revision)
            cache.write_value(entry(revision), json.dumps(listing).encode())
        except Exception as error:
            if listing is None or status_of(error) in (401, 403, 404):
                raise
            date = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry(revision).stat().st_mtime))
            notes.warning(f"Could not check {repository}: {cause_of(error)}. Using the copy of {date}.")
    cache.write_value(entry(listing[0]), json.dumps(listing).encode())
    return listing


def download(repository: str, names: Iterable[str], kind: str = "model", commit: str | None = None) -> Path:
    """Fetch files into the Hub's cache, in order, and return the folder of the last.

    The client retries a 429 itself. Given a commit, it uses its cache without asking.
    """
    from huggingface_hub import hf_hub_download

    with _explaining_errors(repository, kind):
        paths = [hf_hub_download(repository, name, repo_type=kind, revision=commit) for name in names]
    return Path(paths[-1]).parent


def _request_listing(repository: str, kind: str, revision: str | None = None) -> Listing:
    """Only a 429 is retried, so that a wrong id or a dead network shows quickly."""
    from huggingface_hub import repo_info

    info = retrying(
        lambda: repo_info(repository, repo_type=kind, revision=revision, timeout=_TIMEOUT_SECONDS), repository
    )
    return str(info.sha), [file.rfilename for file in info.siblings or []]  # type: ignore[union-attr]


@contextmanager
def _explaining_errors(repository: str, kind: str) -> Iterator[None]:
    """Turn the client's errors into messages that name the cause."""
    try:
        yield
    except Exception as error:  # the client's HTTP library, and so its errors, change between releases
        raise _explanation(error, repository, kind) from error


def _explanation(error: Exception, repository: str, kind: str) -> GptcliError:
    from huggingface_hub import constants, errors

    is_dataset, status = kind == "dataset", status_of(error)
    page = f"datasets/{repository}" if is_dataset else repository
    name = f"hf://{page}" if is_dataset else repository
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{page}, then {log_in}."
        )
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{name} is not a folder, and the Hugging Face Hub offers no {kind} of that name. "
            f"Check the spelling; for a private {kind}, {log_in}."
        )
    if status in (401, 403):
        said = getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None)
        cause = f"{cause_of(error)}: {said:.200}" if said else cause_of(error)
        local = "" if is_dataset else " There is no folder of that name either."
        return InputError(
            f"The Hugging Face Hub refuses access to {name} ({cause}). Your token may have expired or lack "
            f"the permission, or a proxy may forbid it. To give another token, {log_in}.{local}"
        )
    if status == 429:
        return RunError(
            f"The Hugging Face Hub has had too many requests, and will not send {name} (HTTP 429). "
            f"Try again later. For a higher limit, {log_in}."
        )
    if status is None and (number := _disk_errno(error)):
        return RunError(
            f"Could not store {name} in {constants.HF_HUB_CACHE}: {os.strerror(number)}. "
            "HF_HOME moves that cache elsewhere."
        )
    missing = f"{name} is not cached" if is_dataset else f"{name} is not a folder and is not cached"
    if any(isinstance(each, errors.OfflineModeIsEnabled) for each in (error, error.__cause__)):
        return InputError(
            f"{missing}, and HF_HUB_OFFLINE forbids downloading it. Unset that, or name a local folder."
        )
    return InputError(
        f"{missing}, and the Hugging Face Hub cannot be reached ({cause_of(error)}). "
        "Check the network, or name a local folder."
    )


def _disk_errno(error: Exception) -> int | None:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return error.errno
    # Xet, which fetches large files, gives a failed write only as text.
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found and int(found[1]) in (errno.ENOSPC, errno.EROFS, errno.EACCES) else None
