"""The whole table as cells and sentences that are not yet escaped for any format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, product
from string import ascii_lowercase
from typing import NamedTuple

from analyzer.render.several import words
from analyzer.render.several.choices import Choices
from analyzer.render.several.columns import Column, columns_of
from analyzer.render.several.rows import Row, input_text


class Signs(NamedTuple):
    """How a format writes these."""

    times: str
    at_least: str
    best: str  # in words


class Cell(NamedTuple):
    text: str
    is_best: bool = False
    marks: str = ""  # the letters of its notes


class Layout(NamedTuple):
    caption: str
    header: list[tuple[str, str]]  # each heading's qualifier, and the rest of it
    rows: list[list[Cell]]
    align: str  # "l" or "r" for each column
    notes: list[tuple[str, str]]  # each with its letter, or with none if it is on the whole table

    @property
    def headings(self) -> list[str]:
        return [" ".join(filter(None, parts)) for parts in self.header]

    @property
    def header_lines(self) -> list[list[str]]:
        """A narrower header. If a heading has a qualifier, that gets a second line, which the other units use too."""
        if not any(qualifier for qualifier, _ in self.header):
            return [self.headings]
        parts = [(q, rest) if q or not rest.endswith(")") else rest.rsplit(" ", 1) for q, rest in self.header]
        return [list(line) for line in zip(*parts)]


def lay_out(rows: Sequence[Row], choices: Choices, signs: Signs) -> Layout:
    columns = columns_of(rows, choices)
    best = [column.best() if choices.best else [] for column in columns]
    marks, notes = _lettered(rows, words.notes_on(rows, choices))
    labels = {
        "Model": [Cell(row.name, marks=letters) for row, letters in zip(rows, marks)],
        "Input": [Cell(input_text(row.report.inputs, signs.times) if row.report else "failed") for row in rows],
    }
    for heading, tell in (("Pass", words.pass_text), ("GPU", words.gpu_text), ("Measured on", words.machine_text)):
        if len(words.distinct(rows, tell)) > 1:  # otherwise the caption has it
            labels[heading] = [Cell(tell(row) or "-") for row in rows]
    cells = [*labels.values(), *(_cells(column, lowest, signs) for column, lowest in zip(columns, best))]
    caption = words.caption(rows, choices) + (f" {signs.best} marks the lowest in a column." if any(best) else "")
    general = [*_legend(columns, signs, is_marked=any(best)), *words.range_sentences(rows)]
    return Layout(
        caption,
        [*(("", heading) for heading in labels), *((column.qualifier, column.heading) for column in columns)],
        [list(row) for row in zip(*cells)],
        "l" * len(labels) + "r" * len(columns),
        [*notes, *(("", sentence) for sentence in general)],
    )


def _cells(column: Column, best: Sequence[int], signs: Signs) -> list[Cell]:
    cells = []
    for at, item in enumerate(column.figures):
        text = "-" if item is None else signs.at_least * item.is_lower_bound + column.write(item.value)
        cells.append(Cell(f"({text})" if item and item.misfits else text, at in best))
    return cells


def _legend(columns: Sequence[Column], signs: Signs, *, is_marked: bool) -> Iterator[str]:
    figures = [item for column in columns for item in column.figures if item]
    passed_over = ", and is never marked as the lowest" if is_marked else ""
    if any(item.is_lower_bound for item in figures):
        yield f"A figure after {signs.at_least} is a lower bound{passed_over}."
    if any(item.misfits for item in figures):
        yield f"A figure in parentheses is for a run that does not fit its GPU{passed_over}."


def _lettered(rows: Sequence[Row], said: Sequence[Sequence[str]]) -> tuple[list[str], list[tuple[str, str]]]:
    """Each row's letters, and the notes. Sentences on the same rows share a letter, and those on all rows have none."""
    holders: dict[str, list[int]] = {}
    for at, sentences in enumerate(said):
        for sentence in sentences:
            holders.setdefault(sentence, []).append(at)
    groups: dict[tuple[int, ...], list[str]] = {}
    for sentence, places in holders.items():
        groups.setdefault(tuple(places), []).append(sentence)
    on_all = groups.pop(tuple(range(len(rows))), [])
    letters = dict(zip(groups, _letters()))
    marks = [",".join(letter for places, letter in letters.items() if at in places) for at in range(len(rows))]
    notes = [(letters[places], " ".join(sentences)) for places, sentences in groups.items()]
    return marks, [*notes, *(("", sentence) for sentence in on_all)]


def _letters() -> Iterator[str]:
    return ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
