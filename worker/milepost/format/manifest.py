"""The manifest, which makes an archive exist: its checkpoint, its parts, and what a reader needs."""

import hashlib
import time
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_serializer,
    model_serializer,
)

from milepost import __version__
from milepost.errors import Unsupported
from milepost.format.checkpoint import Checkpoint, Size, Time, Token
from milepost.format.records import Record, parse, unseal
from milepost.format.statistics import Statistics, merged

FORMAT_VERSION = 1
"""The version of a new store, and of a manifest that needs no later feature."""
LATEST_FORMAT_VERSION = 2
# nvCOMP's ANS bitstream is private, and may change with its major version.
FEATURE_OF_ALGORITHM = {"none": "planes", "deflate": "deflate", "zstd": "zstd", "ans": "ans-nvcomp6"}
# An archive without optimizer state. The feature stops an older reader from resuming from it.
WEIGHTS_ONLY = "weights-only"
# Residuals, duplicates, predictions and squeezed frames. Every compressed part may have them.
REDUCTIONS = "reductions"
# Several entries of the source. An older reader would restore them into a subdirectory, out of the trainer's sight.
ENTRY_SET = "entry-set"
# Packs that archives may share, and blocks that are decoded from other blocks.
DELTAS = "deltas"
# Rounded optimizer state. An older reader would take it for the exact checkpoint.
COMPACT = "compact"
VERSION_2_FEATURES = frozenset([DELTAS, COMPACT])
KNOWN_FEATURES = VERSION_2_FEATURES | {*FEATURE_OF_ALGORITHM.values(), REDUCTIONS, WEIGHTS_ONLY, ENTRY_SET}
MAX_SHARED_PACKS = 2_000_000


class PackRun(Record):
    """Says where this store has some consecutive packs that a part with deltas needs: its own, or borrowed ones.

    An index names a pack by its origin and number, which are the same in every store.
    """

    origin: Token
    first: Size
    count: Annotated[Size, Field(gt=0)]
    bytes: Size
    start: Size = 0
    """The bytes of all the origin's packs before `first`. With it, manifests alone tell how much archives share."""
    id: Token
    part: Token
    """The archive and the part that put the packs into this store. That archive may since have been deleted."""

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.count)


def within_limit(runs: list[PackRun]) -> list[PackRun]:
    """Refuses runs whose packs are too many to list."""
    if sum(run.count for run in runs) > MAX_SHARED_PACKS:
        raise ValueError(f"names more than {MAX_SHARED_PACKS:,} shared packs")
    return runs


class Part(Record):
    """One index and its packs. A checkpoint that was written in shares, or by several nodes, has a part from each."""

    key: Token
    algorithm: Literal["none", "deflate", "zstd", "ans"]
    packs: Size
    pack_bytes: Size
    index_bytes: Annotated[Size, Field(gt=0)]
    index_sha256: str
    node: str | None = None
    """In a node-local run, the rank whose volume the files came from."""
    statistics: Statistics | None = None
    """The summary of this part, on its way to the manifest. There the checkpoint has that of all parts instead."""
    origin: Token | None = None
    """Set if it was written with deltas: the key that it had when it was first written. Its packs go by that name."""
    runs: Annotated[list[PackRun], Field(fail_fast=True)] = []
    """With deltas: where all the packs lie that its index names."""

    @model_serializer(mode="wrap")
    def _as_version_1(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if self.origin or name not in ("origin", "runs")}


def _distinct(parts: list[Part]) -> list[Part]:
    if len({part.key for part in parts}) < len(parts):
        raise ValueError("names a part twice")
    within_limit([run for part in parts for run in part.runs])
    return parts


class Manifest(Record):
    """The record whose presence makes an archive exist. `device` and `writer` are only there for diagnosis."""

    format: int
    features: list[str]
    checkpoint: Checkpoint
    parts: Annotated[list[Part], Field(min_length=1, fail_fast=True), AfterValidator(_distinct)]
    archived_at: Time
    device: str
    writer: str

    @field_serializer("checkpoint")
    def _without_defaults(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Most fields apply to few archives. A default is thus a part of the format, and must never change."""
        return checkpoint.model_dump(by_alias=True, exclude_defaults=True)

    @property
    def copy_id(self) -> str:
        """Identifies this copy among all copies of the checkpoint, including earlier ones in the same store."""
        return hashlib.sha256(" ".join(part.key for part in self.parts).encode()).hexdigest()[:16]

    @property
    def stored_bytes(self) -> int:
        return sum(part.pack_bytes + part.index_bytes for part in self.parts)

    @property
    def algorithm(self) -> str:
        return "+".join(sorted({part.algorithm for part in self.parts}))

    @property
    def has_deltas(self) -> bool:
        return DELTAS in self.features

    @property
    def runs(self) -> list[PackRun]:
        """Where this store has the shared packs that the archive needs. Two parts may name the same pack."""
        return [run for part in self.parts for run in part.runs]

    @property
    def needs_gpu(self) -> bool:
        return any(part.algorithm == "ans" for part in self.parts)


def new_manifest(checkpoint: Checkpoint, parts: list[Part], device: str) -> Manifest:
    summaries = [part.statistics for part in parts if part.statistics]
    features = sorted({"planes", *(FEATURE_OF_ALGORITHM[part.algorithm] for part in parts)})
    features += [REDUCTIONS] * any(part.algorithm != "none" for part in parts)
    features += [WEIGHTS_ONLY] * bool(checkpoint.weights_of)
    features += [COMPACT] * bool(checkpoint.compact_of)
    features += [ENTRY_SET] * bool(checkpoint.entries and not checkpoint.run_file)
    features += [DELTAS] * any(part.origin for part in parts)
    return Manifest(
        format=FORMAT_VERSION if VERSION_2_FEATURES.isdisjoint(features) else LATEST_FORMAT_VERSION,
        features=features,
        checkpoint=checkpoint.replace(statistics=merged(summaries) if len(summaries) == len(parts) else None),
        parts=[part.replace(statistics=None) for part in parts],
        archived_at=time.time(),
        device=device,
        writer=f"milepost {__version__}",
    )


def read_manifest(data: bytes, what: str) -> Manifest:
    return parse_manifest(unseal(data, what), what)


def parse_manifest(fields: dict[str, Any], what: str) -> Manifest:
    # The format and the features are checked before parsing, because a later format may change every other field.
    check_format(fields.get("format"), what)
    features = fields.get("features")
    if isinstance(features, list) and (unknown := sorted(set(map(str, features)) - KNOWN_FEATURES)):
        raise Unsupported(f"{what} needs the feature {', '.join(unknown):.200}; upgrade Milepost")
    return parse(Manifest, fields, what)


def check_format(version: object, what: str) -> None:
    if version not in (FORMAT_VERSION, LATEST_FORMAT_VERSION):
        raise Unsupported(f"{what} has format version {version!s:.200}; upgrade Milepost")
