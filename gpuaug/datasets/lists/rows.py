"""Reads a list file as rows of a path and a label, whatever program saved it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gpuaug._errors import BadSample
from gpuaug.datasets.findings import shown
from gpuaug.datasets.lists import cells as list_cells
from gpuaug.datasets.lists.cells import NAME_END, SPACE, names_image
from gpuaug.datasets.reading.resolver import Resolver
from gpuaug.datasets.reading.text import Line

Row = tuple[int, str, str]
"""A line's number, its path and its label, which may be empty."""

_SAMPLE_LINES = 1000
_MOST_TITLES = 8
_PATH_TITLE = re.compile(r"(image|img|file|picture|photo)?s?(file|path|name|url|id)*s?|fname")
# Beside such a column, y is a coordinate.
_X_TITLE = re.compile(r"(c|pos|cent(er|re))?[ _]?x[ _]?(\d|min|pos|coord|cent(er|re))?|left")
_LABEL_TITLE = re.compile(
    r"(label|class|target|category|text|transcription|word|mask)(e?s|id|idx|index|name|path)?|y|gt"
)
_PATH_WORD = re.compile(r"(?i)(?:\D*[_ .-])?(id|image|img|file|name|path)(?:[_ .-]\D*)?")
_ROW_NUMBER_TITLES = ("", "index", "idx", "id", "unnamed0")
_FILE_LIKE = re.compile(r"://|\S\.[A-Za-z]\w{1,4}$")
_STRAY = re.compile(
    r"(?:^|[/\\])(?:\._|(?:\.ipynb_checkpoints|__MACOSX)[/\\]|(?:\.DS_Store|Thumbs\.db)$)"
)


class Dialect(NamedTuple):
    """What the user settled. None means that the file decides."""

    delimiter: str | None = None
    header: bool | None = None
    columns: Sequence[int | str] | None = None
    quotes: bool = True
    is_text: bool = False


class RowReader:
    """Works out a file's form from its first lines. The files settle doubtful rows only."""

    def __init__(self, lines: Iterator[Line], dialect: Dialect, resolver: Resolver) -> None:
        self._dialect, self._resolver, self._is_file = dialect, resolver, resolver.is_file
        lines = filter(self._has_content, lines)
        first = list(islice(lines, _SAMPLE_LINES))
        self.delimiter = dialect.delimiter or list_cells.guess_delimiter([t for _, t in first])
        self._lines: Iterator[Line] = chain(first, lines)
        if dialect.quotes:
            self._lines = list_cells.with_quoted_breaks(self._lines, self.delimiter)
        first = list(islice(self._lines, _SAMPLE_LINES))
        self._has_extensions = any(NAME_END.search(text) for _, text in first)
        self._titles: list[str] = []
        start = self._first_row(first)
        self._titles = self._header(first[:start])
        self._lines = chain(first[start:], self._lines)
        self._path_column, self._label_columns, self._width = self._layout(first[start:])

    @property
    def promises_labels(self) -> bool:
        """Whether the file has a column for labels, even if nothing is in it."""
        if self._dialect.columns is not None:
            return bool(self._label_columns)
        is_titled = any(_LABEL_TITLE.fullmatch(_plain(title)) for title in self._titles)
        return is_titled or not (self._width or self._dialect.delimiter or self.delimiter == SPACE)

    @property
    def label_title(self) -> str:
        column = next(iter(self._label_columns), 1)
        return self._titles[column] if column < len(self._titles) else ""

    def _has_content(self, line: Line) -> bool:
        text = line[1].strip()
        if text.startswith(("#", "//", "```")):
            end = NAME_END.search(text)
            return bool(end and text[1] != " " and self._is_file(text[: end.end()]))
        return bool(text.strip(',;|\t "'))

    def _names_file(self, cell: str) -> bool:
        return "://" in cell or self._resolver.search(cell.replace("\\", "/")) is not None

    def _cells(self, text: str) -> list[str]:
        return list_cells.split(text, self.delimiter, self._dialect.quotes)

    def _first_row(self, lines: list[Line]) -> int:
        """How many titles and headers come before the data."""
        if self._dialect.header is False or not lines:
            return 0
        skipped = 1 if self._dialect.header else 0
        if not self._has_extensions:
            return self._end_of_header([text for _, text in lines]) or skipped
        return next(
            (at for at in range(skipped, len(lines)) if self._is_row(lines[at][1])), skipped
        )

    def _end_of_header(self, texts: list[str]) -> int:
        """With no extension to tell a row by, a header must lie above the first file found."""
        rows = [self._cells(text) for text in texts]
        firsts = enumerate(rows[:_MOST_TITLES])
        first_file = next((at for at, row in firsts if any(map(self._names_file, row[:3]))), 1)
        headers = [
            at
            for at in range(first_file)
            if self._is_header(texts[at]) or _differs_from(rows[at], rows[at + 1 :])
        ]
        # Above the first that is as wide as a row are titles, and below it are missing files.
        wide = [at for at in headers if len(rows[at]) == len(rows[-1]) and any(rows[at][1:])]
        return (wide or headers[-1:] or [-1])[0] + 1

    def _is_header(self, text: str) -> bool:
        titles = [_plain(cell) for cell in self._cells(text)]
        if named := [column for column in self._dialect.columns or () if isinstance(column, str)]:
            return _plain(named[0]) in titles
        # A row's label may be a word such as "name", but its path then has a digit or a folder.
        return not re.search(r"[/\\]|\d\d", text) and any(
            title and _PATH_TITLE.fullmatch(title) for title in titles
        )

    def _is_row(self, text: str) -> bool:
        if NAME_END.search(text):
            return True
        path, label = self._without_extension(text)
        is_entry = _FILE_LIKE.search(path) and (label.isdigit() or (label and "/" in path))
        return bool(is_entry) or self._is_file(path)

    def _header(self, preamble: list[Line]) -> list[str]:
        texts = [text for _, text in reversed(preamble)]
        text = next(filter(self._is_header, texts), texts[0] if texts else None)
        return [] if text is None else self._cells(text)

    def _layout(self, lines: list[Line]) -> tuple[int, list[int], int]:
        """The path's column, the label's, and how many there are: 0 for "path, then the rest"."""
        rows = [self._cells(text) for _, text in lines]
        width = max(map(len, rows), default=0)
        if rows and self._titles:
            self._align_titles(rows)
        if self._dialect.columns is not None:
            path, *labels = (self._column(column, width) for column in self._dialect.columns)
            return path, labels, max(len(self._titles), len(rows[0]) if rows else 0)
        if not rows or (self.delimiter == SPACE and not self._is_spaced_table(rows)):
            return 0, [], 0
        used = [at for at in range(width) if any(at < len(row) and row[at] for row in rows)]
        path = self._find_path(rows, used)
        is_even = len({len(row) for row in rows}) == 1
        has_two = max(used, default=0) <= 1 or self._dialect.is_text or not is_even
        if path == 0 and has_two and sum(map(bool, self._titles)) <= 2:
            return 0, [], 0
        others = [at for at in used if at != path]
        return path, self._find_label(others, lines[0]), max(len(self._titles), len(rows[0]))

    def _align_titles(self, rows: list[list[str]]) -> None:
        """CelebA and R give the first column no title, which puts the others over wrong cells."""
        missing = min(len(row) - (not row[-1]) for row in rows if row) - len(self._titles)
        columns, first = self._dialect.columns or (), rows[0]
        path = next((at for at, cell in enumerate(first) if names_image(cell)), 0)
        is_named = any(isinstance(column, str) for column in columns)

        def is_path(column: int) -> bool:
            title = self._title(column)
            given = columns and isinstance(columns[0], str) and _plain(columns[0])
            return bool(title and (title == given or _PATH_TITLE.fullmatch(title)))

        may_be_prose = self.delimiter == SPACE or len(self._titles) < 2
        if missing < 1 or is_path(path) or (may_be_prose and not is_named):
            return
        if missing == 1 and (is_path(path - 1) if path else all(map(_is_number, first[1:]))):
            self._titles.insert(0, "")
        elif is_named:
            raise BadSample(
                f"the header {shown(self._titles)} has fewer titles than the rows have cells. "
                "Give each column a title, or give positions, as in columns=(0, 2)."
            )

    def _is_spaced_table(self, rows: list[list[str]]) -> bool:
        """Whether a number leads each row as a column of its own, and not as a part of a name."""
        if len(self._titles) > 2 and all(len(row) == len(self._titles) for row in rows):
            return any(_LABEL_TITLE.fullmatch(_plain(title)) for title in self._titles)
        if not all(
            len(row) == 2 and names_image(row[1]) and not names_image(row[0]) for row in rows
        ):
            return False
        if self._is_file(" ".join(rows[0])):
            return False
        return self._is_file(rows[0][1]) or all(row[0].isdigit() for row in rows)

    def _column(self, column: int | str, width: int) -> int:
        titles = [title.casefold() for title in self._titles]
        if isinstance(column, str) and column.casefold() in titles:
            return titles.index(column.casefold())
        if isinstance(column, int) and -width <= column < width:
            return column % width
        raise BadSample(
            f"columns names {column!r}, but the file has {width} column(s) and the header "
            f"{shown(self._titles)}. Give titles, or positions from 0."
        )

    def _find_path(self, rows: list[list[str]], used: list[int]) -> int:
        rows, is_name = (
            (rows, names_image) if self._has_extensions else (rows[:3], self._names_file)
        )
        counts = [sum(at < len(row) and is_name(row[at]) for row in rows) for at in used]
        named = [at for at, count in zip(used, counts, strict=True) if 2 * count >= len(rows)]
        # Where files are numbered, a class's number names one too.
        named.sort(key=lambda at: bool(_LABEL_TITLE.fullmatch(self._title(at))))
        titled = [at for at in named or used if _PATH_TITLE.fullmatch(self._title(at) or "-")]
        return (sorted(titled, key=lambda at: self._title(at) == "id") or named or used or [0])[0]

    def _title(self, column: int) -> str:
        return _plain(self._titles[column]) if column < len(self._titles) else ""

    def _find_label(self, others: list[int], first: Line) -> list[int]:
        if self._titles:
            titled = [at for at in others if _LABEL_TITLE.fullmatch(self._title(at))]
            has_x = any(_X_TITLE.fullmatch(self._title(at)) for at in others)
            others = (
                [at for at in titled if not (has_x and self._title(at) == "y")]
                or [at for at in others if self._title(at) not in _ROW_NUMBER_TITLES]
                or [at for at in others if at > 0]
            )
        if len(others) > 1:
            raise BadSample(
                f"line {first[0]}: {shown(first[1])} has several columns that may be the label. "
                "Say which hold the path and the label, as in columns=('file', 'label') or "
                "columns=(0, 2)."
            )
        return others

    def __iter__(self) -> Iterator[Row]:
        for number, text in self._lines:
            try:
                path, label = self._from_columns(text) if self._width else self._path_first(text)
                if _STRAY.search(path):
                    continue
                self._check_path(path, label)
            except BadSample as error:
                if self._titles and self._cells(text) == self._titles:
                    continue  # Joined files repeat their header.
                raise BadSample(f"line {number}: {shown(text)} {error.problem}") from None
            yield number, path, label

    def _check_path(self, path: str, label: str) -> None:
        if not self._has_extensions:
            is_sound = bool(path) and path not in self._titles
        else:
            is_sound = names_image(path) or (
                not NAME_END.search(path) and bool(_FILE_LIKE.search(path)) and bool(label)
            )
        if not (is_sound or ("://" not in path and self._names_file(path))):
            raise BadSample(
                f"does not name an image when it is split at {self.delimiter!r}. Mend the line, "
                "start it with # if it is a note, or pass delimiter=."
            )

    def _from_columns(self, text: str) -> tuple[str, str]:
        cells = self._cells(text)
        if any(cells[self._width :]):
            raise self._too_many_cells()
        cells += [""] * (max([self._path_column, *self._label_columns]) + 1 - len(cells))
        labels = [cells[at] for at in self._label_columns]
        return _bare(cells[self._path_column]), " ".join(labels) if all(labels) else ""

    def _too_many_cells(self) -> BadSample:
        return BadSample(
            f"has too many cells when it is split at {self.delimiter!r}. Put quotes around a cell "
            "that holds that mark, or pass columns=; in a list of two columns, labels='text' "
            "takes the rest of the line."
        )

    def _path_first(self, text: str) -> tuple[str, str]:
        text = text.strip()
        end = self._name_end(text)
        if end is None:
            return self._without_extension(text)
        path, rest = text[:end], text[end:].lstrip(" ")
        if self.delimiter == SPACE:
            rest = rest.strip()
            label = list_cells.unquoted(rest) if self._dialect.quotes else rest
        else:
            label = self._label_in(rest[1:])
        return _bare(path), _bare(label) if path[0] in "'“" else label

    def _name_end(self, text: str) -> int | None:
        """Where the path ends, though it may hold the delimiter or a second extension."""
        ends = [
            match.end()
            for match in NAME_END.finditer(text)
            if self._is_boundary(text[match.end() : match.end() + 200])
        ]
        if len(ends) < 2:
            return ends[0] if ends else None
        if text[0] == '"':
            return next((end for end in ends if text[end - 1] == '"'), ends[0])
        # Two names and nothing else are an image and its mask.
        longer = (end for end in ends[1:3] if end < len(text) and self._is_file(text[:end]))
        return next(longer, ends[0])

    def _is_boundary(self, after: str) -> bool:
        if self.delimiter == SPACE:
            return not after or after[0].isspace()
        return after.lstrip(" ")[:1] in ("", self.delimiter)

    def _label_in(self, rest: str) -> str:
        label, *more = self._cells(rest)
        if not any(more):
            is_whole = self._dialect.is_text and self.delimiter != "\t" and '"' not in rest
            return rest.strip() if is_whole else label
        if self._dialect.is_text:
            return rest.strip()
        raise self._too_many_cells()

    def _without_extension(self, text: str) -> tuple[str, str]:
        cells = self._cells(text) or [""]
        if self.delimiter != SPACE:
            return cells[0], self.delimiter.join(cells[1:]).rstrip(self.delimiter)
        if len(cells) > 1 and len(self._titles) == 1 and self._names_file(text.strip()):
            return text.strip(), ""
        if len(cells) > 2 and cells[-1].isdigit() and not self._dialect.is_text:
            return _bare(text.strip()[: -len(cells[-1])].strip()), cells[-1]
        return cells[0], " ".join(cells[1:])


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d., |]*", cell) is not None


def _differs_from(titles: list[str], rows: list[list[str]]) -> bool:
    """Whether a line is unlike all the rows below it, in the way that a header is."""
    if not titles or any(map(_is_number, titles)):
        return False
    if (word := _PATH_WORD.fullmatch(titles[0])) and not (rows and word[1] in rows[0][0]):
        return True
    return bool(rows) and any(
        not re.search(pattern, title) and all(re.search(pattern, cell) for cell in cells)
        for title, *cells in zip(titles, *rows, strict=False)
        for pattern in (r"\d", r"^[^A-Za-z]+$")
    )


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def _bare(path: str) -> str:
    if len(path) > 1 and path[0] + path[-1] in ("''", "“”"):
        return path[1:-1]
    return list_cells.unquoted(path).strip()
