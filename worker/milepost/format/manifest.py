"""The root manifest: a checkpoint's frozen facts, and the parts that hold its bytes."""

import hashlib
import os
import secrets
import time
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from milepost import __version__
from milepost.errors import Unsupported
from milepost.format.file_tree import EARLIEST_TIME
from milepost.format.records import Record, parse, unseal
from milepost.units import is_printable

FORMAT_VERSION = 1
# nvCOMP's ANS bitstream is private, and may change with its major version.
FEATURE_OF_ALGORITHM = {"none": "planes", "deflate": "deflate", "zstd": "zstd", "ans": "ans-nvcomp6"}
# A reader that did not know it would resume from such an archive.
WEIGHTS_ONLY = "weights-only"
# Residuals, duplicates, predictions and squeezed frames, any of which a part that is coded at all may have.
REDUCTIONS = "reductions"
# A reader that did not know it would put the entries into a directory, where the trainer cannot find them.
ENTRY_SET = "entry-set"
KNOWN_FEATURES = frozenset([*FEATURE_OF_ALGORITHM.values(), REDUCTIONS, WEIGHTS_ONLY, ENTRY_SET])
OPTIMIZER_SAMPLE = "o"
TOKEN = "[0-9a-f]{16}"
MAX_PATH_BYTES = 4096


def is_file_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and is_path(name)


def is_good_name(name: str) -> bool:
    """For a checkpoint that a user names."""
    return is_file_name(name) and is_printable(name) and len(name.encode()) <= 255


def is_path(text: str) -> bool:
    """Whether the system can be handed it. JSON and pickles can hold halves of surrogate pairs, and it cannot."""
    try:
        return 0 < len(os.fsencode(text)) <= MAX_PATH_BYTES and "\0" not in text
    except UnicodeEncodeError:
        return False


def _file_name(name: str) -> str:
    if not is_file_name(name):
        raise ValueError("is not the name of a file")
    return name


def _relative_path(path: str) -> str:
    if not (is_path(path) and all(map(is_file_name, path.split("/")))):
        raise ValueError("is not a path inside the source")
    return path


Token = Annotated[str, Field(pattern=f"^{TOKEN}$")]
FileName = Annotated[str, AfterValidator(_file_name)]
RelativePath = Annotated[str, AfterValidator(_relative_path)]
Size = Annotated[int, Field(ge=0, lt=2**63)]
Step = Annotated[int, Field(gt=-(2**64), lt=2**64)]
Time = Annotated[float, Field(ge=EARLIEST_TIME, le=1e11)]
PointerKind = Literal["link", "name", "step"]


def new_token() -> str:
    return secrets.token_hex(8)


def checkpoint_id(name: str, fingerprint: str) -> str:
    """Derived and not random, so that two workers that archive one checkpoint compete for one manifest."""
    return hashlib.sha256(f"{name}\0{fingerprint}".encode(errors="surrogatepass")).hexdigest()[:16]


def weights_id(whole: str) -> str:
    """Of the weights of the checkpoint with this id. No fingerprint is this short, so it is no other's."""
    return checkpoint_id("weights", whole)


class Fork(Record):
    """Training went back: from this step on, checkpoints of earlier timelines are abandoned."""

    step: Step
    at: Time
    parent: int | None = None
    """The timeline that it leaves, where that is not the one before it."""
    rollback: str | None = None
    """The id of the rollback that asked for it."""


class ObservedSave(NamedTuple):
    """A save that has been seen, whether or not any tier wanted it. It is known again by this if it is copied."""

    step: Step
    saved_at: Time
    sample: str
    timeline: Annotated[int, Field(ge=1)]
    file_samples: list[str]


class Rollback(Record):
    """A timeline that was begun on purpose, and so exists before any checkpoint is saved on it."""

    forks: Annotated[list[Fork], Field(min_length=1, fail_fast=True)]
    """As in a checkpoint. The last is its own."""
    observed: Annotated[list[ObservedSave], Field(fail_fast=True)] = []
    """The saves that were in the source then."""
    source_id: Token | None = None
    """As in a checkpoint."""

    @property
    def token(self) -> str:
        return hashlib.sha256(str(self.forks[-1].rollback).encode(errors="surrogatepass")).hexdigest()[:16]


class Files(NamedTuple):
    """The files of a save whose names differ only in their numbers."""

    found: Size
    filled: Size
    """How many of them are not empty, nor JSON or a pickle that is cut short."""
    unchecked_bytes: Size
    """The size of those whose format does not show whether they are whole."""


class Outline(Record):
    """Which files a save has, so that a later one can be compared with it when only its archive is left."""

    files: dict[str, Files] = {}
    """By pattern. Those in the checkpoint's first entry begin with `*`, which stands for its name."""
    occasional: list[str] = []
    """The patterns that the next save need not have: the one before lacked them, or they were written apart."""
    has_optimizer: bool = False


class RunFile(Record):
    """Marks an archive as one version of something in the source that belongs to no single step."""

    slot: str
    """What its versions have in common: its path, or the pattern of a numbered series."""
    role: str
    """`model`; `last` for a whole state that each save overwrites; `copy` for one that is a checkpoint's very bytes;
    `part` for state that a checkpoint needs beside it; `index` for a list of checkpoints; `pointer`; or `file`."""
    has_tensors: bool = False
    step: Step | None = None
    """From inside it, or from its name."""
    goes_with: Step | None = None
    """The step of the checkpoint that was saved nearest to it in time."""
    is_with_save: bool = False
    """Whether it was written within minutes of that checkpoint."""
    targets: list[FileName] = []
    """The checkpoints that it links to or names."""


class Checkpoint(Record):
    """What is known of a checkpoint when it is archived, and never changes."""

    id: Token
    name: FileName
    step: Step | None
    saved_at: Time
    original_bytes: Size
    fingerprints: list[str]
    inode_digest: str = Field(alias="witness")
    sample: str
    file_count: Size = 0
    changed_at: Time = 0
    layout: str | None = None
    metrics: dict[str, float] = {}
    best: FileName | None = None
    """The checkpoint that the trainer held to be its best when it saved this one."""
    also_best: list[FileName] = []
    """Its best by other measures."""
    pointers: dict[FileName, PointerKind] = {}
    """Files beside the checkpoints through which the trainer finds its latest."""
    flaw: str | None = None
    """Why it is not whole. Such an archive can be restored, but takes no part in retention or resume."""
    forks: Annotated[list[Fork], Field(fail_fast=True)] = []
    """How each timeline after the first began, up to this checkpoint's own."""
    seen_until: Time = 0
    """Saves up to this time were already there when it was archived."""
    follows: Time = 0
    """The time of the newest save on record when it was first seen. It comes after that, whatever its own time says."""
    observed: Annotated[list[ObservedSave], Field(fail_fast=True)] = []
    """The saves that were in the source then, and the most recent others."""
    seen: Annotated[list[tuple[Step, Time, str]], Field(fail_fast=True)] = []
    """What the first release wrote in place of `observed`: the step, time and sample of each."""
    file_samples: list[str] = []
    """As `sample`, for each of its largest kinds of file. They stay the same when other files are added.

    Those of optimizer state come first, and begin with `OPTIMIZER_SAMPLE`.
    """
    source_id: Token | None = None
    """The token of its source's claim on the store. Without one, it counts for every source."""
    nodes: int | None = None
    """How many nodes the job had, if it saved to their local volumes."""
    weights_of: Token | None = None
    """Set if this is that checkpoint without its optimizer state. The sizes and fingerprints here are its own."""
    entries: Annotated[list[RelativePath], Field(fail_fast=True)] = []
    """Unless it is the one entry `name`: the paths in the source that make it up. The archive's root is the source."""
    outline: Outline | None = None
    lacks: str | None = None
    """What the checkpoints before it have and it does not, such as optimizer state. It is then not resumable."""
    is_overwritten: bool = False
    """Whether every save has this same name."""
    began_at: Time | None = None
    ended_at: Time | None = None
    """When its first and its last file were written."""
    deleted: list[Token] = []
    """The last versions of the run files that had left the source, and that a resume therefore does not bring back."""
    rest_of: Token | None = None
    """Set if this holds only the entries that are missing from that checkpoint's archive."""
    run_file: RunFile | None = None

    @property
    def is_a_small_file(self) -> bool:
        """Whether it is a run file that holds no model, such as a configuration or a link."""
        return self.run_file is not None and not self.run_file.has_tensors

    @property
    def paths(self) -> list[str]:
        return self.entries or [self.name]

    @property
    def label(self) -> str:
        """The name for messages, which also says if the archive holds only a part of the checkpoint."""
        return "the rest of " * bool(self.rest_of) + self.name + " (weights only)" * bool(self.weights_of)

    @property
    def timeline(self) -> int:
        return len(self.forks) + 1

    @property
    def resumable(self) -> bool:
        return not (self.flaw or self.weights_of or self.lacks or self.rest_of or self.run_file)

    @property
    def whole_id(self) -> str:
        return self.weights_of or self.id

    def as_weights(self) -> "Checkpoint":
        return self.replace(id=weights_id(self.id), weights_of=self.id)


class Part(Record):
    key: Token
    algorithm: Literal["none", "deflate", "zstd", "ans"]
    packs: Size
    pack_bytes: Size
    index_bytes: Annotated[Size, Field(gt=0)]
    index_sha256: str
    node: str | None = None
    """The rank whose local volume its files came from."""


def _distinct(parts: list[Part]) -> list[Part]:
    if len({part.key for part in parts}) < len(parts):
        raise ValueError("names a part twice")
    return parts


class Manifest(Record):
    format: int
    features: list[str]
    checkpoint: Checkpoint
    parts: Annotated[list[Part], Field(min_length=1, fail_fast=True), AfterValidator(_distinct)]
    archived_at: Time
    device: str
    writer: str

    @property
    def copy_id(self) -> str:
        """Tells this copy from other copies of the checkpoint, earlier ones in the same store included."""
        return hashlib.sha256(" ".join(part.key for part in self.parts).encode()).hexdigest()[:16]

    @property
    def stored_bytes(self) -> int:
        return sum(part.pack_bytes + part.index_bytes for part in self.parts)

    @property
    def algorithm(self) -> str:
        return "+".join(sorted({part.algorithm for part in self.parts}))

    @property
    def needs_gpu(self) -> bool:
        return any(part.algorithm == "ans" for part in self.parts)


def new_manifest(checkpoint: Checkpoint, parts: list[Part], device: str) -> Manifest:
    return Manifest(
        format=FORMAT_VERSION,
        features=sorted({"planes", *(FEATURE_OF_ALGORITHM[part.algorithm] for part in parts)})
        + [REDUCTIONS] * any(part.algorithm != "none" for part in parts)
        + [WEIGHTS_ONLY] * bool(checkpoint.weights_of)
        + [ENTRY_SET] * bool(checkpoint.entries and not checkpoint.run_file),
        checkpoint=checkpoint,
        parts=parts,
        archived_at=time.time(),
        device=device,
        writer=f"milepost {__version__}",
    )


def read_manifest(data: bytes, what: str) -> Manifest:
    fields = unseal(data, what)
    # These two come first, because a later format may change everything else.
    check_format(fields.get("format"), what)
    features = fields.get("features")
    if isinstance(features, list) and (unknown := sorted(set(map(str, features)) - KNOWN_FEATURES)):
        raise Unsupported(f"{what} needs the feature {', '.join(unknown):.200}; upgrade Milepost")
    return parse(Manifest, fields, what)


def check_format(version: object, what: str) -> None:
    if version != FORMAT_VERSION:
        raise Unsupported(f"{what} has format version {version!s:.200}; upgrade Milepost")
