"""The rows of a Parquet file, a few at a time."""

from collections.abc import Collection, Iterator
from typing import Any

from gptcli.data.readers.records import UNREAD, Record, folded
from gptcli.data.readers.sources import Source
from gptcli.errors import InputError

_BATCH_ROWS = 128


def read_parquet(source: Source, wanted: Collection[str] | None) -> Iterator[Record]:
    """The rows, with only the `wanted` columns loaded. The others are there by name, for messages.

    None stands for every column, verbatim.
    """
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f'{source.name} is Parquet, which needs pyarrow. In a clone of gptcli: pip install ".[parquet]"'
        ) from None

    try:
        # With a buffer, a row group is read a page at a time, however large it is.
        with (
            source.open() as file,
            pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as table,
        ):
            if wanted is None:
                yield from _verbatim_rows(table.iter_batches(_BATCH_ROWS, use_threads=False), source.name)
                return
            unread = dict.fromkeys(table.schema_arrow.names, UNREAD)
            columns = [
                name for name in unread if any(n in wanted for n in (name, name.lower(), folded(name)))
            ]
            if not columns:
                yield Record(unread, source.name)
                return
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(
                    unread | {name: _without_nulls(value) for name, value in row.items()},
                    f"{source.name}, row {number}",
                )
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{source.name} is not a whole Parquet file ({reason:.120}). "
            "Unpack it first if it is compressed, or else copy or download it again."
        ) from None


def _verbatim_rows(batches: Iterator[Any], name: str) -> Iterator[Record]:
    from pyarrow import types

    def values(column: Any) -> list[Any]:
        is_time = types.is_temporal(column.type)  # Python's own types have no nanoseconds
        return list((column.cast("string") if is_time else column).to_pylist())

    number = 0
    for batch in batches:
        names = batch.schema.names
        for at, row in enumerate(zip(*map(values, batch.columns), strict=True)):
            number += 1
            cells = tuple(zip(names, row, strict=True))
            fields = {column: _without_nulls(value) for column, value in cells}
            yield Record(fields, f"{name}, row {number}", cells=cells, arrow_row=batch.slice(at, 1))


def _without_nulls(value: Any) -> Any:
    """The value without null keys, which Parquet adds so that all objects in a column have the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
