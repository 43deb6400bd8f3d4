"""x.layout(), as text and as HTML."""

import textwrap
from xml.etree import ElementTree

import numpy as np
import pytest

import plait as flow
from plait.sbp import broadcast, partial_sum, split
from support.on_ranks import as_test, scenario


def mesh(*shape):
    return flow.placement("cpu", np.arange(np.prod(shape)).reshape(shape))


def html_rows(layout):
    root = ElementTree.fromstring(layout._repr_html_().replace("<br>", "\n"))
    return [[cell.text or "" for cell in row] for row in root.iter("tr")]


def text_cells(layout):
    lines = (line.split("|")[1:-1] for line in str(layout).splitlines())
    return [cell.strip() for line in lines for cell in line]


def test_uneven_empty_and_replicated_blocks_as_text():
    layout = flow.Layout((5, 2), mesh(2, 3, 2), (split(0), split(1), broadcast))
    assert str(layout) == textwrap.dedent("""\
        shape (5, 2) on 2 x 3 x 2 cpu ranks as split(0), split(1), broadcast
        axis 0 down; axis 1 across
              0:1          1:2
            +------------+------------+
        0:3 | ranks 0, 1 | ranks 2, 3 |
            +------------+------------+
        3:5 | ranks 6, 7 | ranks 8, 9 |
            +------------+------------+
        Ranks that are listed together hold equal copies.
        Empty on ranks 4, 5, 10, 11.""")


@pytest.mark.parametrize(
    ("shape", "placement", "sbp", "rows"),
    [
        ((), mesh(2), partial_sum, [["", ""], ["", "ranks 0 + 1"]]),
        ((2, 3), None, None, [["", "0:3"], ["0:2", "rank 0"]]),
        ((0, 3), mesh(2), split(1), []),
        (
            (10,),
            flow.placement("cuda", [[3, 1], [0, 2]]),
            (split(0), split(0)),
            [["", "0:3", "3:5", "5:8", "8:10"], ["", "rank 3", "rank 1", "rank 0", "rank 2"]],
        ),
        (
            (2, 7, 3, 5),
            mesh(2, 2),
            (split(3), split(2)),
            [
                ["", "0:3", "3:5"],
                ["0:2, 0:2", "rank 0", "rank 2"],
                ["0:2, 2:3", "rank 1", "rank 3"],
            ],
        ),
        ((4,), mesh(256), broadcast, [["", "0:4"], ["", "ranks 0-255"]]),
        ((4,), mesh(256), partial_sum, [["", "0:4"], ["", "ranks 0 + 1 + ... + 255"]]),
        ((1,), mesh(16, 16), (broadcast, split(0)), [["", "0:1"], ["", "ranks 0, 16, ..., 240"]]),
        ((), mesh(2, 2), (broadcast, partial_sum), [["", ""], ["", "ranks (0, 2) + (1, 3)"]]),
    ],
)
def test_text_and_html_show_the_same_cells(shape, placement, sbp, rows):
    layout = flow.Layout(shape, placement, sbp)
    assert html_rows(layout) == rows
    assert text_cells(layout) == [cell for row in rows[1:] for cell in row[1:]]


def test_256_ranks_stay_readable():
    grid = flow.Layout((4096, 4096), mesh(16, 16), (split(0), split(1)))
    assert sorted(map(int, text_cells(grid))) == list(range(256))
    line = flow.Layout((1000, 8), mesh(256), split(0))
    assert text_cells(line)[7:10] == ["rank 7", "...", "rank 248"]
    assert line.regions[255] == (slice(997, 1000), slice(0, 8))
    scattered = flow.placement("cpu", np.random.default_rng(0).permutation(256).reshape(2, 128))
    for layout in grid, line, flow.Layout((2, 2), scattered, (split(1), partial_sum)):
        assert max(map(len, str(layout).splitlines())) <= 100


def test_a_layout_that_cannot_be_is_refused():
    with pytest.raises(TypeError, match="placement and an sbp"):
        flow.Layout((2,), mesh(2))
    with pytest.raises(RuntimeError, match=r"split"):
        flow.Layout((2,), mesh(2), split(1))


@scenario(3)
def regions_are_what_ranks_hold_and_any_rank_may_ask_alone():
    rank, whole = flow.env.get_rank(), np.arange(15).reshape(3, 5)
    x = flow.tensor(whole, placement=flow.placement("cpu", [2, 0]), sbp=split(1))
    with flow.comm.trace() as traffic:
        if rank == 1:
            assert text_cells(x.layout()) == ["rank 2", "rank 0"]
        else:
            assert x.to_local().tolist() == whole[x.layout().regions[rank]].tolist()
    assert not traffic.events


test_scenario = as_test(__file__)
