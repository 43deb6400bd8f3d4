"""Finding the saved parameter that each of an optimizer's parameters is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias


class Slot(NamedTuple):
    """A parameter's group, and its name if that is known."""

    group: int
    name: str | None


Slots: TypeAlias = Mapping[int, Slot]
"""By the parameter's position among those of all groups."""


def slots_of(groups: Sequence[Mapping[str, Any]]) -> dict[int, Slot]:
    """Those of the "param_groups" of a state dict."""
    slots = []
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        if len(names) != len(group["params"]):
            names = [None] * len(group["params"])
        slots += [Slot(number, name) for name in names]
    return dict(enumerate(slots))


def _unwrapped(names: list[str], others: list[str]) -> list[str]:
    """Without a prefix such as "module.", if that is all that sets them apart from `others`."""
    length = (sum(map(len, names)) - sum(map(len, others))) // len(names)
    prefix = names[0][: max(length, 0)]
    shorter = [name.removeprefix(prefix) for name in names]
    return shorter if prefix.endswith(".") and sorted(shorter) == sorted(others) else names


def _keyed(saved: Slots, own: Slots) -> list[dict[Any, int]] | None:
    """The positions of both by name. None unless the names tell the parameters apart."""
    was, now = ([x.name for x in each.values() if x.name is not None] for each in (saved, own))
    if (len(was), len(now)) != (len(saved), len(own)):
        return None
    sides = (saved, _unwrapped(was, now)), (own, _unwrapped(now, was))
    # Groups that were made from two submodules may each have a "weight".
    for with_group in (False, True):
        keyed = [
            {(slots[i].group * with_group, name): i for i, name in zip(slots, names, strict=True)}
            for slots, names in sides
        ]
        if list(map(len, keyed)) == [len(saved), len(own)]:
            return keyed
    return None


def _sizes(slots: Slots) -> list[int]:
    counts = Counter(slot.group for slot in slots.values())
    return [counts[group] for group in range(max(counts, default=-1) + 1)]


def _listed(slots: Slots, left_out: Iterable[int]) -> str:
    taken = set(left_out)
    return f"{[slot.name for i, slot in slots.items() if i not in taken]!r:.300}"


def pair_up(saved: Slots, own: Slots, are_names_given: bool, strict: bool) -> dict[int, int]:
    """The saved position for each own one: by name where both have names, and else in order.

    Names that the optimizer has only gathered from a module may all have changed, as long as none
    has moved. A ValueError says what does not fit, as the end of a sentence about the saved state.
    """
    if not strict and not (saved and own):
        return {}
    in_order = dict(zip(own, saved, strict=True)) if _sizes(saved) == _sizes(own) else None
    keyed = _keyed(saved, own) if saved and own else None
    if in_order is None and (strict or keyed is None):
        raise ValueError(
            f"was saved with groups of {_sizes(saved)} parameters, but has {_sizes(own)}"
        )
    if keyed is None:
        return in_order or {}
    was, now = keyed
    by_name = {position: was[key] for key, position in now.items() if key in was}
    if in_order is not None and not are_names_given and by_name.items() <= in_order.items():
        return in_order
    if strict and len(by_name) < len(own):
        raise ValueError(
            f"was saved for the parameters {_listed(saved, by_name.values())}, but has "
            f"{_listed(own, by_name)} in their place"
        )
    return by_name


def check_groups(saved: Slots, own: Slots, pairs: Mapping[int, int]) -> None:
    """A scheduler knows the groups by their order, so no parameter may have changed its group."""
    for position, (group, name) in own.items():
        if position in pairs and saved[pairs[position]].group != group:
            raise ValueError(
                f"was saved with the parameter {name or position!r} in group "
                f"{saved[pairs[position]].group}, but has it in group {group}"
            )
