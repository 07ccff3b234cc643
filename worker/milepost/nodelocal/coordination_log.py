"""The records that a job's nodes leave for each other in the first tier. All of them can be lost with the job."""

import re
from contextlib import suppress
from typing import NamedTuple

from pydantic import Field

from milepost.errors import Corrupt, NotFound
from milepost.format.file_tree import Entry
from milepost.format.keys import GANG
from milepost.format.manifest import Checkpoint, FileName, Rollback
from milepost.format.records import R, Record, read_record
from milepost.lanes import run_lanes
from milepost.stores.base import Store
from milepost.workspace.journal import KEPT_STARTS, ChosenCheckpoint, Start

_STARTS, _ROUNDS, _ANSWERS, _REPORTS = (f"{GANG}/{name}" for name in ("starts", "rounds", "answers", "reports"))
_START_KEY = re.compile(rf"{_STARTS}/(\d+)\.(decision|start)\.json")
_ROUND_KEY = re.compile(rf"{_ROUNDS}/(\d+)\.(\d+)\.(call|verdict|end)\.json")
_OF_A_GENERATION = re.compile(rf"{GANG}/\w+/(\d+)\.(\d*).*")
_KEPT_ROUNDS, _READERS, _MAX_REPORTS = 10, 16, 8


class StartDecision(Record):
    """What all nodes of one start resume from. Each start is a generation, whose saves never mix with another's."""

    generation: int
    nodes: int
    checkpoint: ChosenCheckpoint | None
    rollback: Rollback | None = None
    warnings: list[str] = []


class Call(Record):
    """Opens a round: the node that has a save's marker asks the others what they have of it."""

    name: FileName
    step: int
    caller: str
    """Its pod's id."""
    has_marker: bool
    """Whether the caller's own files show that no other node has more to write: a marker, or one whole file."""
    has_settled: bool
    """Whether they had been still for all of `source.settle`."""
    compare: list[str] = []
    """The files that it wants digests of."""


class Answer(Record):
    rank: str
    entries: list[Entry] = []
    inode_digest: str = Field("", alias="witness")
    sample: str = ""
    layout: str | None = None
    flaws: dict[str, str] = {}
    with_tensors: list[str] = []
    digests: dict[str, str] = {}
    has_stopped: bool = False
    """Whether its trainer has ended."""
    problem: str | None = None
    """Why the node cannot give what it has, or had, of this save."""


class Portion(Record):
    rank: str
    inode_digest: str = Field(alias="witness")
    files: list[str]


class CommitPlan(Record):
    """The answers make a complete checkpoint. The first portion is the caller's, and takes what has no bytes."""

    checkpoint: Checkpoint
    portions: list[Portion]
    bare: list[Entry]


class RoundEnd(Record):
    failure: str | None = None
    checkpoint: Checkpoint | None = None
    """What it committed."""
    compare: list[str] = []
    """The files that several nodes have. The caller is to call again, and ask for their digests."""


class SidecarReport(Record):
    """What a node wants the policy's status to show."""

    backlog: dict[str, int] = {}
    """The steps of the saves that have ended and are not archived, by name."""
    missed: dict[str, int] = {}
    warnings: list[str] = []
    unprotected: str | None = None
    """A model or a part of a save on its volume that is never drained."""


_ROUND_RECORDS = {Call: "call", CommitPlan: "verdict", RoundEnd: "end"}
"""The word for each kind of record in its stored key."""


class Round(NamedTuple):
    number: int
    call: Call
    plan: CommitPlan | None
    end: RoundEnd | None


class CoordinationLog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._settled: dict[str, Record] = {}

    def decision(self) -> StartDecision | None:
        keys = self._starts("decision")
        return self._read(StartDecision, keys[-1]) if keys else None

    def decide(self, decision: StartDecision) -> StartDecision:
        """Returns the one that stands."""
        key = f"{_STARTS}/{decision.generation:09}.decision.json"
        if not self.store.create(key, decision.sealed()):
            return self._read(StartDecision, key)
        self._forget(_STARTS, decision.generation - KEPT_STARTS + 1)
        for directory in (_ROUNDS, _ANSWERS, _REPORTS):
            self._forget(directory, decision.generation - 1)
        return decision

    def starts(self) -> list[Start]:
        found = []
        for key in self._starts("start"):
            with suppress(NotFound, Corrupt):
                found.append(self._read(Start, key))
        return found

    def record_start(self, generation: int, start: Start) -> None:
        self.store.create(f"{_STARTS}/{generation:09}.start.json", start.sealed())

    def rounds(self, generation: int) -> list[Round]:
        """The last few, oldest first. Only the last can be open."""
        keys: dict[int, dict[str, str]] = {}
        for found in self.store.list(_ROUNDS):
            if (match := _ROUND_KEY.fullmatch(found.key)) and int(match[1]) == generation:
                keys.setdefault(int(match[2]), {})[match[3]] = found.key
        wanted = {key for of_round in keys.values() for key in of_round.values()}
        self._settled = {key: record for key, record in self._settled.items() if key in wanted}
        return [
            Round(
                number,
                self._read(Call, found["call"]),
                self._read(CommitPlan, found["verdict"]) if "verdict" in found and "end" not in found else None,
                self._read(RoundEnd, found["end"]) if "end" in found else None,
            )
            for number, found in sorted(keys.items())[-_KEPT_ROUNDS // 2 :]
            if "call" in found
        ]

    def post(self, generation: int, number: int, record: Call | CommitPlan | RoundEnd) -> bool:
        """False if another node was first."""
        key = f"{_ROUNDS}/{generation}.{number:09}.{_ROUND_RECORDS[type(record)]}.json"
        if (is_first := self.store.create(key, record.sealed())) and isinstance(record, Call):
            self._forget(_ROUNDS, generation - 1, (generation, number - _KEPT_ROUNDS))
            self._forget(_ANSWERS, generation - 1, (generation, number))
        return is_first

    def answer(self, generation: int, number: int, answer: Answer) -> None:
        self.store.create(f"{_ANSWERS}/{generation}.{number}.{answer.rank}.json", answer.sealed())

    def answered(self, generation: int, number: int) -> set[str]:
        prefix = f"{_ANSWERS}/{generation}.{number}."
        keys = (found.key for found in self.store.list(_ANSWERS) if found.key.startswith(prefix))
        return {key.removeprefix(prefix).removesuffix(".json") for key in keys}

    def answers(self, generation: int, number: int, ranks: set[str]) -> list[Answer]:
        found: list[Answer] = []

        def fetch(_: int, rank: str) -> None:
            found.append(self._fetch(Answer, f"{_ANSWERS}/{generation}.{number}.{rank}.json"))

        run_lanes(min(_READERS, len(ranks)), ranks, fetch)
        return sorted(found, key=lambda answer: answer.rank)

    def report(self, generation: int, rank: str, report: SidecarReport) -> None:
        key = f"{_REPORTS}/{generation}.{rank}.json"
        if report == SidecarReport():
            self.store.delete([key])
        else:
            self.store.put(key, report.sealed())

    def reports(self) -> list[SidecarReport]:
        """Of a few nodes of the newest generation."""
        decision, found = self.decision(), []
        prefix = f"{_REPORTS}/{decision.generation if decision else 0}."
        for key in [found.key for found in self.store.list(_REPORTS) if found.key.startswith(prefix)][:_MAX_REPORTS]:
            with suppress(NotFound, Corrupt):
                found.append(self._fetch(SidecarReport, key))
        return found

    def _starts(self, kind: str) -> list[str]:
        matches = (_START_KEY.fullmatch(found.key) for found in self.store.list(_STARTS))
        return [match[0] for match in matches if match and match[2] == kind]

    def _forget(self, directory: str, before_generation: int, before_round: tuple[int, int] | None = None) -> None:
        old = []
        for found in self.store.list(directory):
            if match := _OF_A_GENERATION.fullmatch(found.key):
                generation = int(match[1])
                is_old_round = before_round and generation == before_round[0] and int(match[2]) < before_round[1]
                old += [found.key] * bool(generation < before_generation or is_old_round)
        self.store.delete(old)

    def _read(self, model: type[R], key: str) -> R:
        """For one that never changes."""
        if not isinstance(record := self._settled.get(key), model):
            record = self._settled[key] = self._fetch(model, key)
        return record

    def _fetch(self, model: type[R], key: str) -> R:
        try:
            return read_record(model, self.store.get(key), f"{self.store.url}/{key}")
        except Corrupt as error:
            raise Corrupt(f"{error}; stop the job, and remove {self.store.url}/{GANG}") from None
