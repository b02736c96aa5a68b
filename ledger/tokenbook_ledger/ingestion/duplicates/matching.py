"""Pairs duplicates with originals one to one, in O(n log n), so that equal concurrent calls all count.

A duplicate accepts an original whose time is in a range, so the greedy algorithm that serves the earliest end first
gives a maximum matching. Stored links are permanent. A new link is added for each path that augments them towards the
maximum matching, so the number of links does not depend on the order of arrival.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from tokenbook_ledger.ingestion.duplicates.records import Record, Traits


class Match(NamedTuple):
    name: str
    """Stored as `match_rule`."""
    tolerance_us: int


class Rule(ABC):
    """Two records can match only if they have a key in common."""

    names: tuple[str, ...]
    is_ordered = False
    """Originals usually start in the order of their duplicates, so that matching is tried first."""

    @abstractmethod
    def list_duplicate_keys(self, record: Record) -> Iterable[Hashable]:
        """Return the keys with which `record` searches for an original, best first."""

    @abstractmethod
    def list_original_keys(self, record: Record) -> Iterable[Hashable]:
        """Return the keys under which `record` is found."""

    @abstractmethod
    def compare_records(self, duplicate: Record, original: Record, key: Hashable) -> Match | None:
        """The result must hold for every original with this `key` and the same traits."""

    def get_source(self, record: Record) -> Hashable:
        """Two records of one source are never the same call."""
        return record.traits.sender

    def get_position(self, original: Record) -> tuple[int, int, str]:
        """The first item is the time that must be within the duplicate's interval."""
        return original.position


class _Pair(NamedTuple):
    root: Record
    name: str


type _Originals = dict[Hashable, dict[Traits, list[Record]]]

_MAX_TRAITS_PER_KEY = 256  # bounds the work if every record has another model or sender


def link_duplicates(records: Sequence[Record], rule: Rule) -> None:
    """Set `original` on each of `records` that `rule` newly matches."""
    duplicates_by_source: dict[Hashable, dict[Record, list[Hashable]]] = defaultdict(dict)
    for record in records:
        is_open = record.match_rule in rule.names if record.original else not record.link_event_id
        if is_open and (keys := list(rule.list_duplicate_keys(record))):
            duplicates_by_source[rule.get_source(record)][record] = keys
    if not duplicates_by_source:
        return
    originals: _Originals = defaultdict(lambda: defaultdict(list))
    for record in sorted(sorted(records, key=rule.get_position), key=attrgetter("tier"), reverse=True):
        for key in rule.list_original_keys(record):
            if len(groups := originals[key]) < _MAX_TRAITS_PER_KEY or record.traits in groups:
                groups[record.traits].append(record)
    for duplicates in duplicates_by_source.values():
        # Rows that are superseded but have no stored link are matched first, because they cannot count again.
        hidden = {record: keys for record, keys in duplicates.items() if record.is_superseded}
        if any(not record.original for record in hidden):
            _Matcher(rule, originals, hidden).add_links()
        for in_order in (True, False) if rule.is_ordered else (False,):
            if any(not record.original for record in duplicates):
                _Matcher(rule, originals, duplicates, in_order=in_order).add_links()


def find_root(record: Record, roots: dict[Record, Record]) -> Record:
    """Return the record that counts instead of `record`. `roots` caches the results, and may hold initial ones."""
    path = []
    while record not in roots and record.original:
        path.append(record)
        record = record.original
    root = roots.get(record, record)
    roots.update(dict.fromkeys(path, root))
    return root


class _Matcher:
    """Matches the duplicates of one source as if none of them had a link yet."""

    def __init__(
        self, rule: Rule, originals: _Originals, duplicates: dict[Record, list[Hashable]], *, in_order: bool = False
    ) -> None:
        """`in_order` gives each duplicate the next original that starts after it."""
        self._in_order = in_order
        self._rule = rule
        self._originals = originals
        self._duplicates = duplicates
        self._detached = set(duplicates)
        self._roots = {record: record for record in duplicates}
        self._sources: dict[Record, frozenset[Hashable]] = {}
        self._used_roots: set[Record] = set()
        self._next_indexes: dict[tuple[int, frozenset[Hashable]], dict[int, int]] = defaultdict(dict)
        """For a list of originals and a duplicate's sources, the index to try instead of an unavailable one."""

    def add_links(self) -> None:
        ordered = sorted(
            self._duplicates, key=attrgetter("position") if self._in_order else attrgetter("stop_us", "position")
        )
        pairs = {record: selected for record in ordered if (selected := self._select_original(record))}
        linked_by_root = {find_root(record.original, self._roots): record for record in ordered if record.original}
        for record in [record for record in pairs if not record.original]:
            pair: _Pair | None = pairs[record]
            while pair and pair.root in linked_by_root:
                pair = pairs.get(linked_by_root[pair.root])
            if pair and pair.root.rank > record.rank and self._is_compatible(pair.root, self._get_sources(record)):
                record.set_original(pair.root, pairs[record].name)

    def _select_original(self, duplicate: Record) -> _Pair | None:
        for key in self._duplicates[duplicate]:
            options = []
            for originals in self._originals.get(key, {}).values():
                first = originals[0]
                if (
                    first.tier >= duplicate.tier
                    and first.traits.observer != duplicate.traits.observer
                    and (match := self._rule.compare_records(duplicate, first, key))
                    and (original := self._find_first_available(duplicate, originals, match.tolerance_us))
                ):
                    options.append((self._rule.get_position(original), original, match.name))
            if options:
                _, original, name = min(options, key=lambda option: option[0])
                self._used_roots.add(root := find_root(original, self._roots))
                return _Pair(root, name)
        return None

    def _find_first_available(self, duplicate: Record, originals: list[Record], tolerance_us: int) -> Record | None:
        get_position = self._rule.get_position
        is_same_tier = originals[0].tier == duplicate.tier
        earliest_us = duplicate.ts_us if self._in_order else duplicate.ts_us - tolerance_us
        lower_bound = duplicate.position if is_same_tier else (earliest_us,)
        index = bisect_left(originals, lower_bound, key=get_position)
        sources = self._get_sources(duplicate)
        next_indexes, skipped = self._next_indexes[id(originals), sources], []
        while index < len(originals):
            if index not in next_indexes:
                root = find_root(originals[index], self._roots)
                if root not in self._used_roots and self._is_compatible(root, sources):
                    break
            skipped.append(index)
            index = next_indexes.get(index, index + 1)
        next_indexes.update(dict.fromkeys(skipped, index))
        if index < len(originals) and get_position(originals[index])[0] <= duplicate.stop_us + tolerance_us:
            return originals[index]
        return None

    def _is_compatible(self, root: Record, sources: frozenset[Hashable]) -> bool:
        return sources.isdisjoint(self._get_sources(root))

    def _get_sources(self, root: Record) -> frozenset[Hashable]:
        if root not in self._sources:
            self._sources[root] = frozenset(map(self._rule.get_source, root.iter_group(self._detached)))
        return self._sources[root]
