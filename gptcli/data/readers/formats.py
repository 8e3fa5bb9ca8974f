"""Choosing a file's format, and the reader of its records if it is not plain text."""

import json
import re
from collections.abc import Callable, Iterator

from gptcli.data.readers.csv_records import read_csv, table_format
from gptcli.data.readers.json_records import read_json
from gptcli.data.readers.parquet_records import read_parquet
from gptcli.data.readers.records import Record, RecordLayout
from gptcli.data.readers.report import Report
from gptcli.data.readers.sources import RECORD_FORMATS, Source
from gptcli.data.readers.text import open_text, read_start, reading

_PARQUET_START = b"PAR1\x15"  # its mark, and the first byte of a page's header
_AMBIGUOUS_SUFFIXES = ("", ".txt", ".text", ".tab")  # a pipe has none, and Excel saves a table as .txt


def format_of(source: Source, given: str, encoding: str | None, layout: RecordLayout) -> str:
    """The file's format: text, json, csv, tsv or parquet. `given` is `data.format`."""
    if declared := declared_format(source, given):
        return declared
    if source.suffix not in _AMBIGUOUS_SUFFIXES:
        return "text"
    start = read_start(source, encoding)
    # Records under a fence or a comment are refused as JSON, which is better than learning their braces.
    names = first_json_keys(re.sub(r"\A\s*(```|//).*", "", start))
    if names is not None and (not source.suffix or layout.fits(names)):
        return "json"
    return table_format(start, layout) or "text"


def declared_format(source: Source, given: str) -> str | None:
    """The format that `data.format`, the suffix or Parquet's signature names."""
    if given != "auto":
        return "json" if given == "jsonl" else given
    if source.suffix in RECORD_FORMATS:
        return RECORD_FORMATS[source.suffix]
    with reading(source), source.open() as file:
        return "parquet" if file.read(len(_PARQUET_START)) == _PARQUET_START else None


def read_records(
    source: Source,
    data_format: str,
    encoding: str | None,
    layout: RecordLayout,
    report: Report,
    choose: Callable[[list[str]], list[str]],
) -> Iterator[Record]:
    """The records of a JSON, CSV, TSV or Parquet file. `choose` is as for `read_json`."""
    if data_format == "json":
        with open_text(source, encoding) as file:
            yield from read_json(file, source.name, layout, report, choose)
    elif not choose([""]):
        return
    elif data_format == "parquet":
        yield from read_parquet(source, None if layout.verbatim else layout.names)
    else:
        with open_text(source, encoding, "" if layout.verbatim else None) as file:
            yield from read_csv(file, source.name, layout, report, tabs=data_format == "tsv")


def first_json_keys(start: str) -> list[str] | None:
    """The keys of the JSON record that a text begins with, if it does."""
    start = start.lstrip()
    try:
        record = json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())[0]
    except (ValueError, RecursionError):  # which is no sign against a record too long to end in `start`
        is_long = len(start) > 1 << 15 and "\n" not in start and start.startswith(('{"', '[{"'))
        return re.findall(r'"(\w+)"\s*:', start) if is_long else None
    return list(record) if isinstance(record, dict) else None
