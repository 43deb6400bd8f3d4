"""A picture of which rank holds which block of a tensor, as text and as HTML."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import numpy as np

from plait import _C
from plait._core.placement import Sbps, sbps_of
from plait._ops.layouts import BROADCAST, PARTIAL_SUM
from plait._size import Size

if TYPE_CHECKING:
    from plait._tensor import Tensor

_T = TypeVar("_T")
_Span: TypeAlias = tuple[int, int]
_Addends: TypeAlias = list[list[int]]  # For each addend of a block, the ranks that have a copy.

_LINE_WIDTH, _CELL_WIDTH = 100, 40
_MOST_CUTS = 16
_GAP = "..."


class _Cell(NamedTuple):
    text: str
    first_rank: int | None = None


class _Picture(NamedTuple):
    title: list[str]
    column_labels: list[str]
    rows: list[tuple[str, list[_Cell]]]
    notes: list[str]


def _is_regular(values: Sequence[int] | Sequence[list[int]]) -> bool:
    """Whether they are many and evenly spaced, so that the first two and the last tell them all."""
    return len(values) > 4 and not np.diff(values, 2, axis=0).any()


def _listed(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if _is_regular(ordered) and ordered[1] - ordered[0] > 1:
        return f"{ordered[0]}, {ordered[1]}, {_GAP}, {ordered[-1]}"
    return ", ".join(_C.ranges_of(ordered, 3))


def _cell(addends: _Addends, names_ranks: bool) -> _Cell:
    terms = [_listed(copies) for copies in addends]
    if len(addends) > 1 and len(addends[0]) > 1:
        terms = [f"({each})" for each in terms]
    if _is_regular(addends):
        terms[2:-1] = [_GAP]
    word = "rank " if len(addends) * len(addends[0]) == 1 else "ranks "
    return _Cell(word * names_ranks + " + ".join(terms), addends[0][0])


def _ends(items: list[_T]) -> list[_T | None]:
    """None stands for those that are left out."""
    half = _MOST_CUTS // 2
    return [*items] if len(items) <= _MOST_CUTS else [*items[:half], None, *items[-half:]]


def _label(spans: Iterable[_Span] | None) -> str:
    return _GAP if spans is None else ", ".join(f"{first}:{end}" for first, end in spans)


def _as_text(picture: _Picture) -> str:
    """Columns that do not fit on a line go on in another table below."""
    import textwrap  # Not at the top, where every `import plait` would pay for it.

    margin = max((len(label) + 1 for label, _ in picture.rows if label), default=0)
    wrapped = [
        [textwrap.wrap(cell.text, _CELL_WIDTH, break_on_hyphens=False) for cell in cells]
        for _, cells in picture.rows
    ]
    widths = [
        max(map(len, itertools.chain([label], *(cells[column] for cells in wrapped))))
        for column, label in enumerate(picture.column_labels)
    ]
    per_table = max(1, (_LINE_WIDTH - margin - 1) // (max(widths, default=0) + 3))

    def line(label: str, texts: Sequence[str], part: slice, bar: str) -> str:
        cells = (f" {text:<{w}} " for text, w in zip(texts[part], widths[part], strict=True))
        return f"{label:<{margin}}{bar}{bar.join(cells)}{bar}".rstrip()

    lines = [*picture.title]
    for first in range(0, len(widths), per_table):
        part = slice(first, first + per_table)
        rule = " " * margin + "+" + "".join("-" * (width + 2) + "+" for width in widths[part])
        lines += [line("", picture.column_labels, part, " ")] * any(picture.column_labels) + [rule]
        for (label, _), cells in zip(picture.rows, wrapped, strict=True):
            for number, texts in enumerate(itertools.zip_longest(*cells, fillvalue="")):
                lines.append(line("" if number else label, texts, part, "|"))
            lines.append(rule)
    return "\n".join(lines + [textwrap.fill(note, _LINE_WIDTH) for note in picture.notes])


def _as_html(picture: _Picture) -> str:
    """Styles are inline, since notebooks drop style sheets. No text of the user's is in it."""

    def heading(label: str, side: str) -> str:
        style = f"padding:2px 8px;font-weight:normal;white-space:nowrap;text-align:{side}"
        return f'<th style="{style}">{label}</th>'

    def block(cell: _Cell) -> str:
        style = "padding:8px;text-align:center;max-width:32em"
        if cell.first_rank is not None:  # The golden angle keeps near ranks' hues apart.
            hue = (210 + cell.first_rank * 137.5) % 360
            style += f";border:1px solid #666;color:#111;background:hsl({hue:.0f},65%,85%)"
        return f'<td style="{style}">{cell.text}</td>'

    head = "".join(heading(label, "center") for label in ["", *picture.column_labels])
    body = "".join(
        f"<tr>{heading(label, 'right')}{''.join(map(block, cells))}</tr>"
        for label, cells in picture.rows
    )
    table = f'<table style="border-collapse:collapse;margin:4px 0"><tr>{head}</tr>{body}</table>'
    return (
        f'<div style="font-family:monospace;overflow-x:auto">{"<br>".join(picture.title)}'
        f"{table if picture.rows else '<br>'}{'<br>'.join(picture.notes)}</div>"
    )


class Layout:
    """Which rank holds which block of a tensor. It prints as a picture, and in notebooks as HTML.

    The placement may name ranks that this job lacks. Without one, the tensor is local.

    In a cell, `0, 1` means that each of these ranks has a copy of the block, and `0 + 1` that each
    has an addend. An axis that is not drawn is whole on every rank. Of more than 16 rows or
    columns, only the first and last 8 are drawn; `regions` has them all.
    """

    def __init__(
        self, shape: Sequence[int], placement: _C.placement | None = None, sbp: Sbps | None = None
    ) -> None:
        self.shape, self.placement = Size(map(operator.index, shape)), placement
        self.sbp: tuple[_C.sbp, ...] = ()
        self._blocks = {_C.rank(): tuple((0, size) for size in self.shape)}
        if placement is None and sbp is None:
            return
        if not isinstance(placement, _C.placement) or sbp is None:
            raise TypeError(f"Layout: needs a placement and an sbp, not {placement!r} and {sbp!r}")
        self.sbp = sbps_of("Layout", sbp)
        self._blocks = {}
        for rank in placement.ranks.ravel().tolist():
            offset, size = _C.region_in(self.shape, placement, sbp, rank)
            self._blocks[rank] = tuple((o, o + s) for o, s in zip(offset, size, strict=True))

    @property
    def regions(self) -> dict[int, tuple[slice, ...]]:
        """For each rank of the placement, the index of its block in the whole value."""
        return {rank: tuple(slice(*s) for s in spans) for rank, spans in self._blocks.items()}

    def __repr__(self) -> str:
        return _as_text(self._picture())

    def _repr_html_(self) -> str:
        return _as_html(self._picture())

    def _holders(self) -> dict[tuple[_Span, ...], _Addends]:
        """Of each block that is not empty."""
        mesh = () if self.placement is None else self.placement.ranks.shape
        found: defaultdict[tuple[_Span, ...], dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for at, (rank, spans) in zip(np.ndindex(*mesh), self._blocks.items(), strict=True):
            if all(first < end for first, end in spans):
                addend = tuple(i for i, sbp in zip(at, self.sbp, strict=True) if sbp == PARTIAL_SUM)
                found[spans].setdefault(addend, []).append(rank)
        return {spans: list(addends.values()) for spans, addends in found.items()}

    def _heading(self) -> str:
        if self.placement is None:
            return f"shape {tuple(self.shape)}, local"
        words = {BROADCAST: "broadcast", PARTIAL_SUM: "partial_sum"}
        sbps = ", ".join(words.get(each, f"split({each.split_axis})") for each in self.sbp)
        mesh = " x ".join(map(str, self.placement.ranks.shape))
        ranks = "rank" if len(self._blocks) == 1 else "ranks"
        return f"shape {tuple(self.shape)} on {mesh} {self.placement.type} {ranks} as {sbps}"

    def _picture(self) -> _Picture:
        holders, notes = self._holders(), []
        some: _Addends = next(iter(holders.values()), [[]])
        if len(some[0]) > 1:
            notes.append("Ranks that are listed together hold equal copies.")
        if len(some) > 1:
            notes.append("Ranks that are joined by + hold addends, whose sum is the block.")
        held = {rank for addends in holders.values() for copies in addends for rank in copies}
        if idle := self._blocks.keys() - held:
            notes.append(f"Empty on rank{'s' * (len(idle) > 1)} {_listed(idle)}.")
        if not holders:
            return _Picture([self._heading()], [], [], notes)

        # One axis goes across. The first goes down, with any others that are split.
        ndim = len(self.shape)
        splits = {each.split_axis for each in self.sbp if each.split_axis}
        across = [max(splits, default=min(ndim - 1, 1))] * (ndim > 0)
        down = sorted({0, *splits} - {*across}) * (ndim > 1)
        grid = {
            (tuple(spans[a] for a in down), tuple(spans[a] for a in across)): addends
            for spans, addends in holders.items()
        }
        rows, columns = (_ends(sorted({place[side] for place in grid})) for side in (0, 1))
        if None in rows + columns:
            notes.append(f"Of {len(grid)} blocks, those at the ends are shown; .regions has all.")

        def cell_at(row: tuple[_Span, ...] | None, column: tuple[_Span, ...] | None) -> _Cell:
            if row is None or column is None:
                return _Cell(_GAP)
            return _cell(grid[row, column], names_ranks=len(columns) <= _MOST_CUTS // 2)

        ways = [
            f"{'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))} {way}"
            for axes, way in ((down, "down"), (across, "across"))
            if axes
        ]
        return _Picture(
            [self._heading(), *["; ".join(ways)] * bool(ways)],
            [_label(column) for column in columns],
            [(_label(row), [cell_at(row, column) for column in columns]) for row in rows],
            notes,
        )


def layout(tensor: Tensor) -> Layout:
    """Which rank holds which block; print it. Nothing is sent, so one rank may call it alone."""
    if tensor.is_local:
        return Layout(tensor.shape)
    return Layout(tensor.shape, tensor.placement, tensor.sbp)
