"""Rank 0's pure step: from what every rank holds to the index, and to who writes what."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

from plait._io import json_tree
from plait._io.replicas import REMEDY
from plait.checkpoint._contents import PARAMETERS, Holding
from plait.checkpoint._folder import shard_name
from plait.checkpoint._index import CheckpointError, Index, IndexedTensor, Piece
from plait.safetensors._checksums import CHUNK_BYTES, Counts
from plait.safetensors._format import DTYPES


class Report(NamedTuple):
    """What one rank has."""

    path: str
    state: json_tree.Node
    random: json_tree.Node
    holdings: dict[str, Holding]

    @staticmethod
    def from_json(fields: list[Any]) -> Report:
        """JSON has turned the tuples into lists."""
        path, state, random, listed = fields
        holdings = {
            name: Holding(is_global, dtype, tuple(shape), tuple(offset), tuple(size), *rest)
            for name, (is_global, dtype, shape, offset, size, *rest) in listed.items()
        }
        return Report(path, state, random, holdings)


def merged(nodes: list[json_tree.Node]) -> json_tree.Node:
    """One tree from one of each rank. Only the parts that differ are kept for each rank."""
    if len({json_tree.to_text(node) for node in nodes}) == 1:
        return nodes[0]
    if all(map(json_tree.items_of, nodes)):
        outlines = {json_tree.to_text(node | {"items": len(node["items"])}) for node in nodes}
        if len(outlines) == 1:
            columns = zip(*map(json_tree.items_of, nodes), strict=True)
            return nodes[0] | {"items": [merged(list(column)) for column in columns]}
    return {"kind": "by_rank", "items": nodes}


class _Assigner:
    def __init__(self, ranks: int) -> None:
        self.tensors: dict[str, IndexedTensor] = {}
        self.duties: list[dict[str, str]] = [{} for _ in range(ranks)]
        self._bytes = [0] * ranks

    def add(self, stored_name: str, name: str, holdings: dict[int, Holding]) -> None:
        """Gives each region to the one of its holders that has the least to write."""
        holders: defaultdict[tuple[Counts, Counts], list[int]] = defaultdict(list)
        for rank, holding in holdings.items():
            if holding.checksums:
                holders[holding.offset, holding.size].append(rank)
        like = next(iter(holdings.values()))
        pieces = []
        for (offset, size), ranks in holders.items():
            for rank in ranks:
                if holdings[rank].checksums != holdings[ranks[0]].checksums:
                    raise CheckpointError(
                        f"checkpoint.save: {name!r} differs between ranks {ranks[0]} and {rank}, "
                        f"which hold replicas of it; {REMEDY}"
                    )
            writer = min(ranks, key=self._bytes.__getitem__)
            self._bytes[writer] += math.prod(size) * DTYPES[like.dtype].itemsize
            self.duties[writer][stored_name] = name
            pieces.append(Piece(writer, offset, size, holdings[writer].checksums))
        self.tensors[stored_name] = IndexedTensor(like.dtype, like.shape, pieces)


def _check_alike(name: str, holdings: dict[int, Holding], ranks: int) -> None:
    def describe(rank: int) -> str:
        if rank not in holdings:
            return "missing"
        is_global, dtype, shape, *_ = holdings[rank]
        return f"a {'global' if is_global else 'local'} {dtype} tensor of shape {shape}"

    for rank in range(1, ranks):
        if describe(rank) != describe(0):
            raise CheckpointError(
                f"checkpoint.save: {name!r} is {describe(0)} on rank 0, "
                f"but {describe(rank)} on rank {rank}"
            )


def _check_local_replicas(name: str, holdings: dict[int, Holding]) -> None:
    ranks = [rank for rank, holding in holdings.items() if holding.is_local_replica]
    for rank in ranks:
        if holdings[rank] != holdings[ranks[0]]:
            raise CheckpointError(
                f"checkpoint.save: {name!r} differs between ranks {ranks[0]} and {rank}, which "
                "hold replicas of it under DistributedDataParallel; comm.broadcast(p.data, 0) "
                "gives all rank 0's value, and a deep copy of the model is saved for each rank"
            )


def assign_writers(reports: list[Report], tag: str) -> tuple[Index, list[dict[str, str]]]:
    """The index, and for each rank the tensors that it writes: the stored name to its own.

    It stores replicas once, equal local tensors once, and unequal local ones for each rank.
    """
    by_name: defaultdict[str, dict[int, Holding]] = defaultdict(dict)
    for rank, report in enumerate(reports):
        if report.path != reports[0].path:
            raise CheckpointError(
                f"checkpoint.save: all ranks must name one folder, but rank 0 names "
                f"{reports[0].path} and rank {rank} names {report.path}"
            )
        for name, holding in report.holdings.items():
            by_name[name][rank] = holding

    assigner, taken = _Assigner(len(reports)), set(by_name)
    own_names: list[dict[str, str]] = [{} for _ in reports]
    for name, holdings in by_name.items():
        if any(holding.is_global for holding in holdings.values()):
            _check_alike(name, holdings, len(reports))
            assigner.add(name, name, holdings)
        elif len(set(holdings.values())) == 1:
            assigner.add(name, name, holdings)
        else:
            _check_local_replicas(name, holdings)
            for rank, holding in holdings.items():
                own_names[rank][name] = json_tree.unused_name(f"{name}@rank{rank}", taken)
                taken.add(own_names[rank][name])
                assigner.add(own_names[rank][name], name, {rank: holding})

    for report, renamed in zip(reports, own_names, strict=True):
        for node in json_tree.walk(report.state):
            if json_tree.kind_of(node) == "tensor":
                node["name"] = renamed.get(node["name"], node["name"])
            elif json_tree.kind_of(node) == "object" and PARAMETERS in node:
                node[PARAMETERS] = [renamed.get(name, name) for name in node[PARAMETERS]]
    # Every rank writes a file, if only an empty one: it is the sign that the rank has finished.
    files = [shard_name(tag, rank) for rank in range(len(reports))]
    state, random = merged([r.state for r in reports]), merged([r.random for r in reports])
    return Index(CHUNK_BYTES, files, assigner.tensors, state, random), assigner.duties
