"""Groups and sums Python objects by key. Keys keep their first-seen order, and a missing key reads as empty or 0."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal


def group_by_key[K, V](items: Iterable[V], get_key: Callable[[V], K]) -> defaultdict[K, list[V]]:
    groups = defaultdict[K, list[V]](list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def sum_by_key[K](amounts: Iterable[tuple[K, Decimal]]) -> defaultdict[K, Decimal]:
    totals = defaultdict[K, Decimal](Decimal)
    for key, amount in amounts:
        totals[key] += amount
    return totals
