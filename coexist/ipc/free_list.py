"""The free ranges of one region."""

import bisect


class FreeList:
    """Gives out the lowest range that fits, in a time that does not grow with the number of ranges."""

    def __init__(self, size: int) -> None:
        # Each range's stop by its start, and its start by its stop.
        self._stops: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        # By length: the starts of the ranges, negated and sorted, so that the lowest is the cheapest to remove.
        # There are few lengths, since n different ones add up to n * n / 2 pages.
        self._by_length: dict[int, list[int]] = {}
        self._add(0, size)

    def ranges(self) -> list[tuple[int, int]]:
        """Return the start and stop of each range, in order."""
        return sorted(self._stops.items())

    def take(self, size: int) -> int | None:
        """Allocate from the lowest range that fits, and return the offset, or None."""
        lowest = None
        for length, negated_starts in self._by_length.items():
            if length >= size and (lowest is None or -negated_starts[-1] < lowest):
                lowest = -negated_starts[-1]
        if lowest is not None and (stop := self._remove(lowest)) > lowest + size:
            self._add(lowest + size, stop)
        return lowest

    def put(self, start: int, stop: int) -> None:
        """Mark a range as free, and merge it with its free neighbours."""
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if stop in self._stops:
            stop = self._remove(stop)
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        self._stops[start] = stop
        self._starts[stop] = start
        bisect.insort(self._by_length.setdefault(stop - start, []), -start)

    def _remove(self, start: int) -> int:
        """Remove the range that starts here, and return its stop."""
        stop = self._stops.pop(start)
        del self._starts[stop]
        negated_starts = self._by_length[stop - start]
        del negated_starts[bisect.bisect_left(negated_starts, -start)]
        if not negated_starts:
            del self._by_length[stop - start]
        return stop
