"""Recording a new run in its folder: run.json, the resolved config, and copies of piped data."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from stat import S_IRWXG, S_IRWXO
from typing import Any

from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.config.schema import MODEL_KEYS, Config
from gptcli.config.urls import Url, is_url
from gptcli.config.values import is_in_file
from gptcli.config.yaml_file import dump_settings
from gptcli.data.corpus import Corpus, write_documents
from gptcli.data.readers.report import Report
from gptcli.data.readers.sources import STDIN, find_sources
from gptcli.errors import notes
from gptcli.storage.atomic import atomically, write_text
from gptcli.storage.cache import PRIVATE
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.request import SECTIONS, training_settings

_READ = 0o444
_HEADER = "# Every setting of this run, given or derived. Run it again with: gptcli train -c config.yaml\n"


def record_new_run(folder: RunFolder, given: Config, plan: Plan) -> RunRecord:
    corpus = plan.corpus
    # The record comes first: it is what marks a half-made folder as ours after a kill.
    record = RunRecord(
        updated=time.time(),
        requested=training_settings(given),
        data_fingerprint=corpus.fingerprint,
        timings=plan.execution.timings,
        place=os.path.abspath(folder.path),  # noqa: PTH100 (keeps links)
    )
    folder.write_record(record)
    locations = [*plan.config.data.path, *plan.config.data.val]
    piped = {STDIN, *(source.name for source in corpus.piped)}
    on_disk = [location for location in locations if not is_url(location) and location not in piped]
    if denied := _denied_mode_bits(on_disk, plan.config.data.exclude):
        _restrict_folder(folder.path, denied)
    # Nothing says who else may read what came from a pipe, or from a URL with a secret.
    is_private = corpus.piped or any(Url(location).is_private for location in filter(is_url, locations))

    copies = {}
    for number, source in enumerate(corpus.piped, 1):
        name = "piped" if number == 1 else f"piped-{number}"  # no suffix, so it is read as the pipe was
        copies[STDIN if source.name == "stdin" else source.name] = name
        with atomically(folder.path / name) as partial:
            partial.touch(PRIVATE)
            shutil.copyfile(source.path, partial)
    with atomically(folder.validation) as partial:
        partial.touch(PRIVATE if is_private else 0o666 & ~denied)
        rows = corpus.labelled and corpus.labelled.as_read(plan.tokenizer, plan.config.model.context or 0)
        write_documents(partial, plan.validation_documents(), replace(corpus, labelled=rows))
    write_text(folder.config, _HEADER + dump_settings(_portable_settings(plan.config, corpus, copies)))
    return folder.seal(record)


def _denied_mode_bits(named: list[str], exclude: list[str]) -> int:
    """The mode bits of the group, the others or both, if one of these files or folders is closed to them."""
    files = [source.path for source in find_sources(named, exclude, Report())]
    modes = {path.stat().st_mode for path in (*map(Path, named), *files)}
    return sum(who for who in (S_IRWXG, S_IRWXO) if any(not mode & who & _READ for mode in modes))


def _restrict_folder(folder: Path, denied: int) -> None:
    """Clear the `denied` mode bits of the whole folder, as samples, summary and model can quote the data."""
    if (mode := folder.stat().st_mode) & denied:
        with suppress(OSError):  # a file system without modes
            folder.chmod(mode & ~denied)
            notes.info(f"{folder} is closed to the users who may not read its data.")


def _portable_settings(config: Config, corpus: Corpus, copies: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The settings, with paths that hold from any working directory, and URLs pinned to what was read."""
    sections = config.model_dump(include=set(SECTIONS), exclude_none=True)
    data, train = sections["data"], sections["train"]
    data["documents"] = corpus.documents
    for key in ("path", "val"):
        data[key] = [
            copies.get(path) or (Url(path).pinned() if is_url(path) else os.path.abspath(path))  # noqa: PTH100
            for path in getattr(config.data, key)
        ]
    train["reward"] = [os.path.abspath(n) if is_in_file(n) else str(n) for n in config.train.reward]  # noqa: PTH100
    for key, name in train.items():
        if f"train.{key}" in MODEL_KEYS and os.path.exists(name):  # noqa: PTH110 (otherwise it is a Hub id)
            train[key] = os.path.abspath(name)  # noqa: PTH100
    return {
        name: {key: value for key, value in keys.items() if value != []} for name, keys in sections.items()
    }
