"""The record cache, which lets a process scan a long history without a request for each manifest.

A store's `cache/` holds copies of its records in a few segments. A copy is used only for an object that the store has
just listed with the same key, size, time and version. So the listing alone says what exists, and a segment that is
missing, stale or damaged costs only time.

Segments never change. A writer adds one, and removes those that it has merged into it, so writers need no lock.
"""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import zstandard

from milepost.errors import Corrupt, MilepostError, NotFound, Unavailable, Unsupported
from milepost.format import keys
from milepost.format.checkpoint import UnparsedSaves, new_token
from milepost.format.manifest import Manifest
from milepost.format.records import MAX_RECORD_BYTES, MAX_VALUES, R, Record, too_large, unseal
from milepost.lanes import map_in_lanes
from milepost.stores.base import Store, StoredObject
from milepost.tensorfiles.bounded_json import count_values

FEWEST_RECORDS = 16
"""A store with fewer records has no cache. They are read in one round of requests."""
BATCH = 4
"""A segment is written once this many records are in none."""
SETTLE_SECONDS = 2
"""A record that was read younger than this is read again before it is cached, since some stores date to the second."""
# Each segment has at least this many times the records of the next. So 10,000 records are in at most four segments, and
# the cost of merging grows with the logarithm of their number.
_RATIO = 8
_MAX_SEGMENT_BYTES, _MAX_SEGMENT_RECORDS, _READERS = 64 << 20, 50_000, 16

Parse = Callable[[dict[str, Any], str], R]
"""Makes a record of the fields that are stored under a key."""


class _Merge(NamedTuple):
    """What brings the segments up to date."""

    records: set[StoredObject]
    replaced: set[str]


class RecordCache:
    """The records that this process has read from one store, and what it knows of the store's segments."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records: dict[str, dict[StoredObject, Any]] = {}  # by directory
        self._unsettled: set[StoredObject] = set()
        self._segments: dict[str, frozenset[StoredObject]] = {}
        self._lines: dict[StoredObject, bytes] = {}  # the records of the segments, until they are asked for
        self._distrusted: set[StoredObject] = set()
        self._has_listed = False
        self._lock = threading.RLock()  # A trainer's threads share a catalog.

    def begin_scan(self) -> None:
        """Lets the segments be listed again. That is done at most once for each scan, and only if it is of use."""
        self._has_listed = False

    def read(
        self, directory: str, listing: list[StoredObject], parse: Parse[R], bypass: bool = False
    ) -> dict[StoredObject, R | MilepostError]:
        """Returns each listed record, or the error of a damaged one. A record that has just gone is left out."""
        with self._lock:
            return self._read(directory, listing, parse, bypass)

    def evict(self, wrong_keys: Iterable[str]) -> None:
        """Drops records that differ from the store's although their listing has not changed, as after bit rot.

        Their segments are deleted if that is allowed, so that other processes find the damage too.
        """
        with self._lock:
            wrong = set(wrong_keys)
            self._has_listed = False
            self._load_segments()
            held = (*self._records.values(), *self._segments.values())
            self._distrusted |= {found for objects in held for found in objects if found.key in wrong}
            self._records = {
                directory: {found: record for found, record in records.items() if found.key not in wrong}
                for directory, records in self._records.items()
            }
            with suppress(Unavailable):
                self._delete({key for key, held in self._segments.items() if any(found.key in wrong for found in held)})

    def is_behind(self) -> bool:
        """Whether `update` would save the next process a round of requests. It only reads."""
        return len(self._plan().records.difference(*self._segments.values())) >= FEWEST_RECORDS

    def update(self) -> None:
        """Brings the store's segments up to date with the last scan."""
        with self._lock:
            merge, records = self._plan(), self._cacheable()
            for batch in _batches(merge.records):
                key = keys.cache_segment(new_token())
                self._store.put(key, _encode({found: records[found] for found in batch}))
                self._segments[key] = frozenset(batch)
            self._delete(merge.replaced)

    def _read(
        self, directory: str, listing: list[StoredObject], parse: Parse[R], bypass: bool
    ) -> dict[StoredObject, R | MilepostError]:
        known = {} if bypass else self._records.get(directory, {})
        settled = {found for found in self._unsettled if found in known and _has_settled(found)}
        read = {found: known[found] for found in listing if found in known and found not in settled}
        unread = [found for found in listing if found not in read]
        if not bypass:
            if len(unread) >= FEWEST_RECORDS:
                self._load_segments()
            read |= self._from_segments(unread, parse)
        unread = [found for found in unread if found not in read]
        self._unsettled -= {*unread, *(known.keys() - read.keys())}
        self._unsettled.update(found for found in unread if not _has_settled(found))
        read |= zip(unread, map_in_lanes(_READERS, unread, lambda found: self._fetch(found, parse)), strict=True)
        # Only sound records are kept, so a damaged one is read again in case it has been repaired.
        self._records[directory] = {found: record for found, record in read.items() if isinstance(record, Record)}
        if bypass and (damaged := [found.key for found in unread if isinstance(read[found], MilepostError)]):
            self.evict(damaged)
        return {found: read[found] for found in listing if read[found] is not None}

    def _cacheable(self) -> dict[StoredObject, Record]:
        everything = (item for records in self._records.values() for item in records.items())
        return {found: record for found, record in everything if found.version and found not in self._unsettled}

    def _plan(self) -> _Merge:
        """Merges the uncached records with the small segments, and with those that are damaged or mostly stale."""
        loose = set(self._cacheable())
        if len(loose) < FEWEST_RECORDS:
            return _Merge(set(), set())
        self._load_segments()
        kept: dict[str, set[StoredObject]] = {}
        for key, held in sorted(self._segments.items(), key=lambda item: (-len(item[1]), item[0])):
            if 2 * len(current := loose & held) > len(held):
                kept[key], loose = current, loose - current
        if len(loose) < BATCH and len(kept) == len(self._segments):
            return _Merge(set(), set())
        for key, current in reversed(list(kept.items())):
            if len(current) < _RATIO * len(loose) and len([*_batches(loose | current)]) == 1:
                loose |= kept.pop(key)
        return _Merge(loose, self._segments.keys() - kept.keys())

    def _delete(self, segments: set[str]) -> None:
        self._store.delete(sorted(segments))
        self._segments = {key: held for key, held in self._segments.items() if key not in segments}

    def _load_segments(self) -> None:
        """Reads the segments that are new. If one has gone, a writer has just merged it, so they are listed again."""
        for _ in range(0 if self._has_listed else 3):
            self._has_listed = True
            try:
                listed = [found.key for found in self._store.list(keys.CACHE) if keys.CACHE_KEY.fullmatch(found.key)]
                self._segments = {key: self._segments[key] for key in listed if key in self._segments}
                for key in [key for key in listed if key not in self._segments]:
                    self._load_segment(key)
                return
            except NotFound:
                continue
            except Unavailable:
                return

    def _load_segment(self, key: str) -> None:
        try:
            lines = _decode(self._store.get(key))
        except (Corrupt, ValueError, TypeError, RecursionError, zstandard.ZstdError):
            lines = {}
        self._segments[key] = frozenset(lines)
        for records in self._records.values():
            lines = {found: line for found, line in lines.items() if found not in records}
        self._lines |= lines

    def _from_segments(self, listing: list[StoredObject], parse: Parse[R]) -> Iterator[tuple[StoredObject, R]]:
        for found in listing:
            if (line := self._lines.pop(found, None)) and found not in self._distrusted:
                with suppress(Corrupt, Unsupported, ValueError, LookupError, TypeError, RecursionError):
                    yield found, parse(_fields_of(line), found.key)

    def _fetch(self, found: StoredObject, parse: Parse[R]) -> R | MilepostError | None:
        what = f"{self._store.url}/{found.key}"
        if found.size > MAX_RECORD_BYTES:
            return too_large(what)
        try:
            return parse(unseal(self._store.get(found.key), what), found.key)
        except NotFound:
            return None
        except (Corrupt, Unsupported) as error:
            return error


def _has_settled(found: StoredObject) -> bool:
    return time.time() - found.modified >= SETTLE_SECONDS


def _batches(records: Iterable[StoredObject]) -> Iterator[list[StoredObject]]:
    """Splits records into segments, oldest first. Manifests that follow each other are alike, and compress well."""
    batch, size = list[StoredObject](), 0
    for found in sorted(records, key=lambda found: (found.modified, found.key)):
        if batch and (size + found.size > _MAX_SEGMENT_BYTES or len(batch) == _MAX_SEGMENT_RECORDS):
            yield batch
            batch, size = [], 0
        batch.append(found)
        size += found.size
    if batch:
        yield batch


def _encode(records: dict[StoredObject, Record]) -> bytes:
    """One Zstandard frame with a checksum. Its first line lists the objects, and then each has a line."""
    lines = [_json([*records]), *map(_line_of, records.values())]
    return zstandard.ZstdCompressor(write_checksum=True).compress(b"\n".join(lines))


def _decode(data: bytes) -> dict[StoredObject, bytes]:
    # A record may grow a little when it is written again, and the first line comes on top.
    if not 0 < zstandard.frame_content_size(data) <= 2 * _MAX_SEGMENT_BYTES:
        raise ValueError("the segment is too large")
    listing, *lines = zstandard.decompress(data).split(b"\n", _MAX_SEGMENT_RECORDS)
    objects = [StoredObject(str(key), *rest) for key, *rest in _parse_json(listing)]
    return dict(zip(objects, lines, strict=True))


def _line_of(record: Record) -> bytes:
    """A record's JSON. A manifest's `observed`, which is most of it and seldom needed, comes after a tab."""
    if not isinstance(record, Manifest):
        return _json(record.model_dump(by_alias=True))
    # Unlike in the manifest, the defaults are written too. pydantic parses them faster than it copies them.
    checkpoint = record.checkpoint.model_dump(by_alias=True, exclude={"observed"})
    fields = record.model_dump(by_alias=True, exclude={"checkpoint"}) | {"checkpoint": checkpoint}
    saves = record.checkpoint.observed
    return _json(fields) + b"\t" + (saves.text if isinstance(saves, UnparsedSaves) else _json(saves))


def _fields_of(line: bytes) -> dict[str, Any]:
    body, _, saves = line.partition(b"\t")
    fields = dict(_parse_json(body))
    if saves:
        fields["checkpoint"]["observed"] = UnparsedSaves(saves)
    return fields


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _parse_json(text: bytes) -> Any:
    if count_values(text) > MAX_VALUES:
        raise ValueError("it has too many values")
    return json.loads(text)
