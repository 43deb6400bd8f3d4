from collections import Counter, OrderedDict, defaultdict, namedtuple

import pytest

import plait as flow
from plait.utils import global_view


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


class Attributes(dict):
    def __init__(self, *items, **more):
        super().__init__(*items, **more)
        self.__dict__ = self


@pytest.mark.parametrize(
    "make",
    [dict, OrderedDict, Counter, Attributes, lambda **items: defaultdict(list, items),
     lambda **items: Named("batch", **items)],
)  # fmt: skip
def test_graphs_and_global_view_keep_the_classes_of_containers(make):
    pair = namedtuple("Pair", "first second")
    nest = make(x=pair(flow.ones(2), None))
    ranks = flow.placement.all("cpu")
    graph = flow.nn.Graph.trace(lambda given: given)
    converted = global_view.to_global(nest, ranks, flow.sbp.broadcast)
    for result in (graph(nest), converted):
        assert type(result) is type(nest)
        assert type(result["x"]) is pair
        assert result["x"].first.tolist() == [1, 1]
        assert getattr(result, "x", result["x"]) is result["x"]
    assert converted["x"].first.is_global
    assert nest["x"].first.is_local
