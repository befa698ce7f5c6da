"""Text and tables as people save them, with faults reported by file and line.

A source is a path, a glob, an fsspec URL or `dataset:NAME[:CONFIG]:SPLIT`, or a list of these.
"""

import csv
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import fsspec

import truestep as ts

Location = str | os.PathLike[str]
Source = Location | Sequence[Location]
Column = str | tuple[str, ...]
"""A column's name, or the names that it may go by. The first is its key."""
Place = tuple[str, int]
Row = tuple[Place, dict[str, Any]]

_DATASET = "dataset:"
_LINES_TO_HEADER = 20
_QUOTED_BY_SPREADSHEET = re.compile(r'"[^"]*(?:""[^"]*)+"')
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass
class Table:
    """Columns of values as the file has them, and the place that each row came from."""

    columns: dict[str, list[Any]]
    places: list[Place]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, column: str) -> list[Any]:
        return self.columns[column]

    def __contains__(self, column: str) -> bool:
        """Whether any row has a value in this column."""
        return any(value is not None for value in self.columns.get(column, ()))

    def fault(self, row: int, cause: str) -> ts.UsageError:
        return _fault(self.places[row], cause)

    def text(self, column: str) -> list[str]:
        for row, value in enumerate(self[column]):
            if not isinstance(value, str | int | float):
                raise self.fault(row, f"{column} should be text, not {value!r:.60}.")
        return [str(value) for value in self[column]]

    def names(self, column: str) -> list[str]:
        """Text that identifies something, without the spaces around it."""
        return [value.strip() for value in self.text(column)]

    def numbers(self, column: str, default: float = math.nan) -> list[float]:
        """Finite numbers, with `default` where a value is missing."""
        values = enumerate(self[column])
        return [default if value is None else self._number(column, row) for row, value in values]

    def _number(self, column: str, row: int) -> float:
        text = str(self[column][row]).strip()
        if _THOUSANDS_OR_DECIMALS.fullmatch(text):
            readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
            raise self.fault(row, f"{column} {text!r} could be {readings}. Write one of those.")
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.fault(row, f"{column} should be a number such as 1.5, not {text!r:.60}.")
        return number


def read_lines(source: Source) -> Iterator[str]:
    """Stream every line, blank ones too. Any line ending becomes `\\n`, and is kept."""
    for path in expand(source):
        yield from _lines(path)


def read_text(source: Source) -> str:
    return "".join(read_lines(source))


def read_table(
    source: Source,
    columns: Sequence[Column],
    optional: Sequence[Column] = (),
    *,
    positional: bool = False,
    skip_incomplete: bool = False,
) -> Table:
    """All of `read_rows` at once."""
    table = Table({_names(column)[0]: [] for column in (*columns, *optional)}, [])
    rows = read_rows(
        source, columns, optional, positional=positional, skip_incomplete=skip_incomplete
    )
    for place, values in rows:
        table.places.append(place)
        for key, value in values.items():
            table.columns[key].append(value)
    return table


def read_rows(
    source: Source,
    columns: Sequence[Column],
    optional: Sequence[Column] = (),
    *,
    positional: bool = False,
    skip_incomplete: bool = False,
) -> Iterator[Row]:
    """Stream the rows of CSV, TSV, JSON Lines, JSON, Parquet, text or a Hugging Face data set.

    Cells of text files stay text. A missing value is `None` in an `optional` column. In the others
    it is an error, or with `skip_incomplete` a row left out and counted. With `positional`, a
    file with no header holds the columns in order. A `.txt` file is one column, a row a line.
    """
    wanted = _Wanted(columns, optional, positional)
    for path in expand(source):
        kept = skipped = 0
        for place, values in _rows(path, wanted):
            values = {key: _present(values.get(key)) for key in wanted.keys}
            missing = next((key for key in wanted.required if values[key] is None), None)
            if missing is None:
                kept += 1
                yield place, values
            elif skip_incomplete:
                skipped += 1
            else:
                raise _fault(place, f"{missing} has no value. Fill it in or remove the row.")
        if skipped:
            ts.warn(f"{path}: left out {skipped:,} of {kept + skipped:,} rows for a missing value.")
        if not kept:
            raise ts.UsageError(f"{path} has no rows with {', '.join(wanted.required)}.")


def expand(source: Source) -> list[str]:
    """The source's files, with globs resolved in sorted order."""
    paths = []
    for location in [source] if isinstance(source, str | os.PathLike) else source:
        path = os.fspath(location)
        if path.startswith(_DATASET):
            paths.append(path)
            continue
        system, inner = fsspec.url_to_fs(path)
        if system.exists(inner):
            paths.append(path)
        elif found := sorted(system.glob(inner)):
            paths += map(system.unstrip_protocol, found) if "://" in path else found
        else:
            raise ts.UsageError(f"{path} does not exist. Check the path, which starts from here.")
    return paths


def suffix(path: str) -> str:
    """The ending that tells the format: `.csv` for `Train.CSV.gz`."""
    name = PurePath(path.lower())
    return name.with_suffix("").suffix if _compression(path) else name.suffix


def open_file(path: str, mode: str = "rb", **options: Any) -> Any:
    """A context manager for a local or remote file, unpacked as its name says."""
    return fsspec.open(path, mode, compression=_compression(path), expand=False, **options)


class _Wanted:
    """The columns to read, found under any letter case, spacing or accepted name."""

    def __init__(
        self, columns: Sequence[Column], optional: Sequence[Column], positional: bool
    ) -> None:
        self.positional = positional
        self.names = {_names(column)[0]: _names(column) for column in (*columns, *optional)}
        self.keys = list(self.names)
        self.required = self.keys[: len(columns)]

    def find(self, header: Sequence[str]) -> dict[str, list[int]]:
        """The positions of each key that the header has."""
        plain = [_plain(name) for name in header]
        found: dict[str, list[int]] = {}
        for key, names in self.names.items():
            for name in names:
                positions = [i for i, other in enumerate(plain) if other == _plain(name)]
                if positions and key not in found:
                    found[key] = [i for i in positions if header[i] == name] or positions
        return found

    def locate(self, header: Sequence[str], place: Place) -> dict[str, int]:
        found = self.find(header)
        for key in self.required:
            if key not in found:
                names = " or ".join(map(repr, self.names[key]))
                raise _fault(place, f"no column {names}. Found: {list(header)!r:.200}")
        for key, positions in found.items():
            if len(positions) > 1:
                raise _fault(place, f"{len(positions)} columns are named {key!r}. Rename one.")
        return {key: positions[0] for key, positions in found.items()}


def _rows(path: str, wanted: _Wanted) -> Iterator[Row]:
    if path.startswith(_DATASET) or os.path.isdir(path):  # noqa: PTH112
        return _named_rows(_dataset_records(path), wanted)
    match suffix(path):
        case ".parquet" | ".pq":
            return _named_rows(_parquet_records(path), wanted)
        case ".jsonl" | ".ndjson" | ".json":
            return _named_rows(_json_records(path), wanted)
        case ".xlsx" | ".xls" | ".ods":
            raise ts.UsageError(f"{path} is a workbook. Save its sheet as CSV UTF-8.")
        case ".txt" if len(wanted.required) == 1:
            place, key = f"{path}, line", wanted.required[0]
            lines = enumerate(_lines(path), 1)
            return (((place, n), {key: line.rstrip("\n")}) for n, line in lines if line.strip())
    return _delimited_rows(path, wanted)


def _lines(path: str) -> Iterator[str]:
    number = 0
    try:
        # Bad bytes pass the decoder, which reads ahead, and are caught on their own line.
        with open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for line in file:
                number += 1
                line.encode()
                yield line
    except UnicodeEncodeError:
        raise _fault((f"{path}, line", number), "not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ts.UsageError(f"{path} cannot be read: {error}") from None


def _delimited_rows(path: str, wanted: _Wanted) -> Iterator[Row]:
    place, lines = f"{path}, line", _lines(path)
    top = list(islice(lines, _LINES_TO_HEADER))
    if not "".join(top).strip():
        return
    start, delimiter, header = _find_header(top, wanted)
    if above := sum(bool(line.strip()) for line in top[:start]):
        ts.say(f"{path}: passed over {above} line(s) above the header on line {start + 1}.")
    records = _split(chain(top[start:], lines), delimiter, (place, start + 1))
    if header is None:
        header = wanted.required
    else:
        next(records)
    positions = wanted.locate(header, (place, start + 1))
    width = len(header)
    for number, cells in records:
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            cause = f"{len(cells)} fields where {width} are expected ({', '.join(header):.100})"
            raise _fault((place, number), f"{cause}. Look for a missing or stray {delimiter!r}.")
        yield (place, number), {key: cells[position] for key, position in positions.items()}


def _find_header(top: list[str], wanted: _Wanted) -> tuple[int, str, list[str] | None]:
    """The line, the delimiter and the names that best match the wanted columns."""
    candidates = [
        (start, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for start, line in enumerate(top)
        for delimiter in sorted("\t,;|", key=lambda mark: mark not in line)
        if line.strip()
    ]
    best = max(candidates, key=lambda c: len(wanted.find(c[2]).keys() & wanted.required))
    if wanted.positional and not wanted.find(best[2]).keys() >= set(wanted.required):
        start = candidates[0][0]
        return start, next((mark for mark in "\t;,| " if mark in top[start]), "\t"), None
    return best


def _split(lines: Iterator[str], delimiter: str, place: Place) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and cells."""
    first = next(lines)
    lines = chain([first], lines)
    file, start = place
    if delimiter == " ":
        yield from enumerate(map(str.split, lines), start)
    elif delimiter == "\t" and not re.fullmatch(r'"[^"\t]*"(\t"[^"\t]*")*\s*', first):
        # In TSV a quote is a character like any other, and must not swallow the next rows.
        for number, line in enumerate(lines, start):
            cells = line.rstrip("\n").split("\t")
            yield number, [_unquote(cell) for cell in cells] if '""' in line else cells
    else:
        csv.field_size_limit(2**31 - 1)
        spaced = f"{delimiter} " in first
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        number = start
        try:
            for cells in reader:
                yield number, cells
                number = start + reader.line_num
        except csv.Error as error:
            cure = 'Put a field that has quotes in quotes, and write each inner one as "".'
            raise _fault((file, number), f"a stray quote ({error}). {cure}") from None


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_BY_SPREADSHEET.fullmatch(cell) else cell


def _named_rows(records: Iterable[tuple[Place, Any]], wanted: _Wanted) -> Iterator[Row]:
    header: list[str] | None = None
    names: dict[str, str] = {}
    for place, record in records:
        if not isinstance(record, Mapping):
            raise _fault(place, f"a row should be an object with keys, not {record!r:.60}.")
        if list(record) != header:
            header = list(record)
            names = {key: header[i] for key, i in wanted.locate(header, place).items()}
        yield place, {key: record[name] for key, name in names.items()}


def _json_records(path: str) -> Iterator[tuple[Place, Any]]:
    place, number = f"{path}, line", 1
    try:
        if next(filter(None, map(str.strip, _lines(path))), "").startswith("["):
            yield from _numbered(path, json.loads("".join(_lines(path))))
            return
        for number, line in enumerate(_lines(path), 1):
            if line.strip():
                yield (place, number), json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        cause = f"not JSON at column {error.colno} ({error.msg}). Write one object a line."
        raise _fault((place, number + error.lineno - 1), cause) from None


def _parquet_records(path: str) -> Iterator[tuple[Place, Any]]:
    arrow = ts.require("pyarrow", "recipes")
    parquet = ts.require("pyarrow.parquet", "recipes")
    try:
        with open_file(path) as file:
            batches = parquet.ParquetFile(file).iter_batches(1024)
            yield from _numbered(path, chain.from_iterable(b.to_pylist() for b in batches))
    except (OSError, arrow.ArrowException) as error:
        raise ts.UsageError(f"{path} cannot be read as Parquet: {error}") from None


def _dataset_records(path: str) -> Iterator[tuple[Place, Any]]:
    datasets = ts.require("datasets", "recipes")
    try:
        if path.startswith(_DATASET):
            name, *choices = path.removeprefix(_DATASET).split(":")
            if not 1 <= len(choices) <= 2:
                raise ValueError("write it as dataset:NAME:SPLIT or dataset:NAME:CONFIG:SPLIT")
            dataset = datasets.load_dataset(name, *choices[:-1], split=choices[-1])
        else:
            dataset = datasets.load_from_disk(path)
    except (OSError, ValueError) as error:
        raise ts.UsageError(f"{path} cannot be read as a data set: {error}") from None
    if isinstance(dataset, dict):
        raise ts.UsageError(f"{path} holds splits. Name the folder of one: {', '.join(dataset)}.")
    return _numbered(path, dataset)


def _numbered(path: str, records: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    place = f"{path}, row"
    return (((place, number), record) for number, record in enumerate(records, 1))


def _compression(path: str) -> str | None:
    return fsspec.utils.infer_compression(path.lower())  # type: ignore[no-any-return]


def _names(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _present(value: Any) -> Any:
    blank = not value.strip() if isinstance(value, str) else value != value
    return None if blank else value


def _fault(place: Place, cause: str) -> ts.UsageError:
    return ts.UsageError(f"{place[0]} {place[1]}: {cause}")
