"""Files from the Hugging Face Hub. What is cached is used as it is, without asking the network."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gptcli.errors import GptcliError, InputError, RunError
from gptcli.storage.network import cause_of, retrying, status_of

_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
PATIENCE = 10  # seconds to wait for the Hub's first answer


def cached_folder(model_id: str) -> Path | None:
    """Where the cache keeps whatever files it has of this model.

    This follows the cache's documented layout, since importing the Hub's client would delay every start.
    """
    from huggingface_hub import constants

    if not _MODEL_ID.fullmatch(model_id):
        raise InputError(
            f"{model_id} is neither a folder nor a Hugging Face Hub id, such as openai-community/gpt2."
        )
    repository = Path(constants.HF_HUB_CACHE, f"models--{model_id.replace('/', '--')}")
    try:
        commit = (repository / "refs" / "main").read_text(encoding="utf-8").strip()
    except OSError:
        return None
    return repository / "snapshots" / commit


def list_files(model_id: str) -> list[str]:
    """The names of a model's files. Only a 429 is retried, so a wrong id or dead network shows quickly."""
    import huggingface_hub

    with explained(model_id):
        info = retrying(lambda: huggingface_hub.model_info(model_id, timeout=PATIENCE), model_id)
    return [file.rfilename for file in info.siblings or []]


def download(model_id: str, names: Iterable[str]) -> Path:
    """Fetch files into the cache, in order, and return their folder. The client retries a 429 itself."""
    import huggingface_hub

    with explained(model_id):
        paths = [huggingface_hub.hf_hub_download(model_id, name) for name in names]
    return Path(paths[-1]).parent


@contextmanager
def explained(repository: str, dataset_url: str | None = None) -> Iterator[None]:
    """Turn the client's errors about a model, or a dataset, into messages that name the cause."""
    try:
        yield
    except Exception as error:  # the client's HTTP library, and so its errors, change between releases
        raise _explanation(error, repository, dataset_url) from error


def _explanation(error: Exception, repository: str, dataset_url: str | None) -> GptcliError:
    from huggingface_hub import constants, errors

    name, status = dataset_url or repository, status_of(error)
    page, kind = (f"datasets/{repository}", "dataset") if dataset_url else (repository, "model")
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
        local = "" if dataset_url else " There is no folder of that name either."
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
    missing = f"{name} is not cached" if dataset_url else f"{name} is not a folder and is not cached"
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
