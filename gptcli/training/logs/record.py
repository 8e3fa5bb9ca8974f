"""The record of a new run: what was asked for, its resolved config, and the text that it must keep."""

import os
import shutil
import time
from typing import Any

from gptcli.atomic import atomically, write_text
from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.config.schema import Config
from gptcli.config.yaml_file import dump_settings
from gptcli.data.corpus import Corpus, write_documents
from gptcli.data.readers.sources import STDIN, is_url
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.request import SECTIONS, training_settings

_HEADER = "# Every setting of this run, given or derived. Run it again with: gptcli train -c config.yaml\n"


def record_new_run(folder: RunFolder, given: Config, plan: Plan) -> RunRecord:
    corpus = plan.corpus
    # The record comes first: it is what marks a half-made folder as ours after a kill.
    record = RunRecord(
        updated=time.time(), requested=training_settings(given), data_fingerprint=corpus.fingerprint
    )
    folder.write_record(record)

    copies = {}
    for number, source in enumerate(corpus.piped, 1):
        name = "piped" if number == 1 else f"piped-{number}"  # no suffix, so it is read as the pipe was
        copies[STDIN if source.name == "stdin" else source.name] = name
        with atomically(folder.path / name) as partial:
            shutil.copyfile(source.path, partial)
    with atomically(folder.validation) as partial:
        write_documents(partial, plan.validation_documents())
    write_text(folder.config, _HEADER + dump_settings(_portable(plan.config, corpus, copies)))
    return folder.seal(record)


def _portable(config: Config, corpus: Corpus, copies: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The settings, with paths that hold from any working directory."""
    sections = config.model_dump(include=set(SECTIONS), exclude_none=True)
    data, train = sections["data"], sections["train"]
    data |= {"documents": corpus.documents, "control_tokens": corpus.control_tokens or False}
    for key in ("path", "val"):
        data[key] = [
            copies.get(path) or (path if is_url(path) else os.path.abspath(path))  # noqa: PTH100 (keeps links)
            for path in data[key]
        ]
    for key in ("from", "teacher"):
        if os.path.exists(train.get(key, "")):  # noqa: PTH110 (otherwise it is a Hub id)
            train[key] = os.path.abspath(train[key])  # noqa: PTH100
    return {
        name: {key: value for key, value in keys.items() if value != []} for name, keys in sections.items()
    }
