"""Predictions written out as they come."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from truestep.errors import UsageError

Row = Mapping[str, Any]
_DELIMITERS = {".jsonl": None, ".csv": ",", ".tsv": "\t"}


def check_destination(out: Path | None) -> None:
    if out is not None and out.suffix.lower() not in _DELIMITERS:
        raise UsageError(f"--out {out} should end in {', '.join(_DELIMITERS)}.")


def write_rows(rows: Iterable[Row], out: Path | None) -> int:
    """Returns the number of rows. The file gets its name only once it is complete."""
    if out is None:
        return _write(rows, sys.stdout, None)
    partial = out.with_name(f"{out.name}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    try:
        with file:
            count = _write(rows, file, _DELIMITERS[out.suffix.lower()])
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
    return count


def as_rows(outputs: Any) -> Iterator[Row]:
    """A step's outputs, which hold an entry for each sample, as a row for each."""
    if isinstance(outputs, tuple):
        outputs = {f"output_{index}": each for index, each in enumerate(outputs)}
    columns = outputs if isinstance(outputs, Mapping) else {"output": outputs}
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _write(rows: Iterable[Row], file: TextIO, delimiter: str | None) -> int:
    count, table = 0, None
    for row in rows:
        count += 1
        if delimiter is None:
            file.write(f"{_as_json(row)}\n")
            continue
        if table is None:
            table = csv.DictWriter(file, list(row), delimiter=delimiter, lineterminator="\n")
            table.writeheader()
        table.writerow({k: v if isinstance(v, str) else _as_json(v) for k, v in row.items()})
    return count


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
