"""Decides whether a source owns its stores, and which of their archives are its run's.

A source claims its stores when it first syncs, and its archives carry that claim. Another source takes over only if
it goes on with the same run: it has one of the run's saves, or a resume is about to fill it. It inherits what was
archived until then. From there on neither sees the other's new archives, and the former owner deletes nothing.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from milepost.format.identities import FOR_EVER, STRAY, SourceRecord
from milepost.format.manifest import Checkpoint, ObservedSave, Rollback
from milepost.planner.history import is_same_bytes
from milepost.repository.contents import Contents
from milepost.units import format_time

# Time for a former owner that is still in use to notice the takeover, and to say so.
_PROBATION_SECONDS = 24 * 3600
ADOPT = "`milepost adopt STORE -f POLICY`"


class SourceAddress(NamedTuple):
    """Where a source is. The fields are those of a claim."""

    host: str
    path: str
    inode: int | None = None

    def is_that_of(self, claim: SourceRecord) -> bool:
        return claim.path == self.path and claim.host in (self.host, "")


@dataclass(frozen=True)
class RunFilter:
    """The archives and rollbacks that a source takes for its run's. One without a known claim counts for all."""

    until: Mapping[str, float] = field(default_factory=dict)
    """By claim, the time of the last save that counts."""

    @classmethod
    def of(cls, own: Iterable[SourceRecord], everyone: Iterable[SourceRecord]) -> "RunFilter":
        until = dict.fromkeys((STRAY, *(claim.token for claim in everyone)), -FOR_EVER)
        for claim in own:
            for token, limit in (claim.inherits | {claim.token: FOR_EVER}).items():
                until[token] = max(limit, until.get(token, limit))
        return cls(until)

    def has(self, record: Checkpoint | Rollback) -> bool:
        return _time_of(record) <= self.until.get(record.source_id or "", FOR_EVER)

    def has_all_of(self, source_id: str | None) -> bool:
        """False for a source elsewhere, even one that this took over from."""
        return self.until.get(source_id or "", FOR_EVER) == FOR_EVER

    def within(self, contents: Contents) -> Contents:
        copies = {id_: copy for id_, copy in contents.copies.items() if self.has(copy.checkpoint)}
        return replace(contents, copies=copies, rollbacks=list(filter(self.has, contents.rollbacks)))


@dataclass(frozen=True)
class OwnershipStatus:
    """What a source may do in its stores."""

    run_filter: RunFilter = field(default_factory=RunFilter)
    own: Sequence[SourceRecord] = ()
    """Oldest first. The last goes into each new archive."""
    pending: SourceRecord | None = None
    """A claim that must be recorded before anything else is written."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why, for each tier that is another run's."""
    is_undecided: bool = False
    """Whether the source is new and has no save yet, so that nothing shows whose it is."""
    why_not_delete: str | None = None
    why_keep_inherited: str | None = None

    @property
    def source_id(self) -> str | None:
        return self.own[-1].token if self.own else None

    def has_inherited(self, checkpoint: Checkpoint) -> bool:
        return all(checkpoint.source_id != claim.token for claim in self.own)


class Evidence(NamedTuple):
    """What is known of a source that has no claim of its own."""

    saves: Sequence[Checkpoint]
    is_resuming: bool
    open_tiers: Collection[str]
    """Those in which archives without a claim need no proof: the source has used them, or they have no owner."""


def owner_of(source_records: Iterable[SourceRecord]) -> SourceRecord | None:
    return max(source_records, key=lambda claim: claim.rank, default=None)


def run_filter_for(source_records: Collection[SourceRecord], place: SourceAddress | None = None) -> RunFilter:
    """For a reader that does not scan a source: that of the claim which was made at this place, or else the owner's."""
    here = [c for c in source_records if place and c.host == place.host and place.path in ("", c.path)]
    claim = max(here, key=_age, default=None) or owner_of(source_records)
    return RunFilter.of([claim] if claim else [], source_records)


class Ownership:
    """`recorded` has the claims in the source's workspace. The stores' contents and `handovers` are by tier."""

    def __init__(
        self,
        place: SourceAddress,
        recorded: Sequence[SourceRecord],
        tiers: Mapping[str, Contents],
        handovers: Mapping[str, str],
        now: float,
    ) -> None:
        self._place, self._recorded, self._tiers, self._now = place, recorded, tiers, now
        done = {
            token
            for held in (recorded, *(t.source_records for t in tiers.values()))
            for c in held
            for token in c.handovers
        }
        self._handovers = {name: token for name, token in handovers.items() if token not in done}
        self._set_aside(())
        self.own = sorted(filter(self._is_own, self.source_records), key=_age)
        """Oldest first."""
        if recorded and self.own and _age(self.own[-1]) < max(map(_age, recorded)):
            self.own = []  # The volume has been claimed from elsewhere since, and has come back.

    def of_known_source(self, still_there: Collection[SourceRecord]) -> OwnershipStatus:
        """`still_there` has the other claims whose sources can be seen from here."""
        mine, runs = self.own[-1], {claim.run for claim in self.own}
        others = (name for name, held in self._tiers.items() if runs.isdisjoint(c.run for c in held.source_records))
        refused = self._set_aside(
            [name for name in others if self._tiers[name].source_records and self._is_taken(name)]
        )
        owner = owner_of(self.source_records) or mine
        ownership = OwnershipStatus(RunFilter.of(self.own, self.source_records), self.own, refused=refused)
        if self._handovers:
            unrelated = owner_of(claim for claim in self.source_records if claim.run not in runs)
            return self._taking_over([*self.own, *filter(None, [unrelated])], FOR_EVER, 0, refused)
        if owner in self.own or owner.is_superseded:
            return replace(ownership, why_keep_inherited=self._why_keep_inherited(mine, still_there))
        reason = f"the source {owner.where} has taken over the stores; to take them back, run {ADOPT} here"
        ownership = replace(ownership, why_not_delete=reason)
        if mine.is_superseded and mine.number >= owner.number:
            return ownership
        claim = self._new_claim(self.own, FOR_EVER, number=owner.number, is_superseded=True)
        return replace(ownership, pending=claim)

    def of_new_source(self, evidence: Evidence) -> OwnershipStatus:
        """For a source without a claim. It is refused, or left undecided, or takes over from its likeliest parent."""
        known = self._newest_known(evidence.saves)
        parent = max(self.source_records, key=lambda claim: self._likeness(claim, known), default=None)
        is_here = parent is not None and self._place.is_that_of(parent)
        is_its_volume = parent is not None and parent in self._recorded and parent.path == self._place.path
        goes_on = bool(known) or is_its_volume or (evidence.is_resuming and not evidence.saves)
        taken = [
            n
            for n, held in self._tiers.items()
            if self._is_taken(n) and (held.source_records or n not in evidence.open_tiers)
        ]
        if evidence.saves and taken and not (goes_on or is_here or self._handovers):
            refused = self._set_aside(taken)
            return self._taking_over([], FOR_EVER, 0, refused) if self._tiers else OwnershipStatus(refused=refused)
        if (parent or taken) and not (evidence.saves or goes_on or self._handovers or (is_here and not taken)):
            reason = f"this source is new and empty; a resume or {ADOPT} makes it the owner of the stores"
            may_delete = (
                is_here and parent == owner_of(self.source_records) and not self._why_keep_inherited(parent, ())
            )
            view = RunFilter.of([parent] if parent else [], self.source_records)
            return OwnershipStatus(view, is_undecided=True, why_not_delete=None if may_delete else reason)
        keep_until = 0.0
        if taken and not self._handovers:
            keep_until = FOR_EVER if not goes_on else 0 if is_here else self._now + _PROBATION_SECONDS
            keep_until = max(keep_until, parent.keeps_inherited_until if parent else 0)
        parents = [claim for claim in self.source_records if claim == parent or (parent and _is_twin(claim, parent))]
        # A source that is elsewhere may still be saving, and what it saves from now on is not this one's.
        view = RunFilter.of(parents, self.source_records)
        until = FOR_EVER if is_here else max(map(_time_of, filter(view.has, self._records())), default=0)
        return self._taking_over(parents, until, keep_until, {})

    def _likeness(self, claim: SourceRecord, known: Checkpoint | None) -> tuple[object, ...]:
        """The parent has the source's newest known save. Of several, it is the last here, or the last to archive."""
        view = RunFilter.of([claim], self.source_records)
        if self._place.is_that_of(claim) or claim in self._recorded:
            return known is not None and view.has(known), True, _age(claim)
        copies = (copy for held in self._tiers.values() for copy in held.copies.values() if view.has(copy.checkpoint))
        archived_at = max((copy.manifest.archived_at for copy in copies if copy.checkpoint.resumable), default=0)
        return known is not None and view.has(known), False, archived_at, claim.rank

    def _is_own(self, claim: SourceRecord) -> bool:
        if claim.inode is None:
            return self._place.is_that_of(claim)
        return claim in self._recorded and (claim.inode == self._place.inode or self._place.is_that_of(claim))

    def _is_taken(self, tier: str) -> bool:
        """Whether it holds a source's checkpoints, and has not been handed over."""
        held = self._tiers[tier]
        real = (copy.checkpoint for copy in held.copies.values() if not copy.checkpoint.is_a_small_file)
        return any(c.source_id or not held.source_records for c in real) and tier not in self._handovers

    def _set_aside(self, names: Collection[str]) -> dict[str, str]:
        """Leaves these tiers out of all that follows, and gives the reason for each."""
        owners = {name: owner_of(self._tiers[name].source_records) for name in names}
        self._tiers = {name: held for name, held in self._tiers.items() if name not in names}
        stored = (claim for held in self._tiers.values() for claim in held.source_records)
        self.source_records = list({claim.token: claim for claim in (*stored, *self._recorded)}.values())
        fix = f"give this one a path or prefix of its own, or if it is the same run, hand the store over with {ADOPT}"
        return {
            name: f"holds the checkpoints of another source{f', {owner.where}' if owner else ''}; {fix}"
            for name, owner in owners.items()
        }

    def _records(self) -> list[Checkpoint | Rollback]:
        stores = self._tiers.values()
        return [
            *(c.checkpoint for held in stores for c in held.copies.values()),
            *(r for h in stores for r in h.rollbacks),
        ]

    def _newest_known(self, saves: Sequence[Checkpoint]) -> Checkpoint | None:
        """The archive of one of these saves, or else one that has seen it. Many runs may have the same step 0."""
        ids, by_step = {save.id for save in saves}, {save.step: save for save in saves if save.step}

        def is_there(known: Checkpoint | ObservedSave) -> bool:
            return known.step in by_step and is_same_bytes(known, by_step[known.step or 0])

        def has_seen(archive: Checkpoint) -> bool:
            return any(map(is_there, (*archive.observed, *(ObservedSave(*save, 1, []) for save in archive.seen))))

        archived = [c for c in self._records() if isinstance(c, Checkpoint) and c.source_id != STRAY]
        same, have_seen = [c for c in archived if c.id in ids or is_there(c)], filter(has_seen, archived)
        return max(same, key=_time_of, default=None) or min(have_seen, key=_time_of, default=None)

    def _why_keep_inherited(self, mine: SourceRecord | None, still_there: Collection[SourceRecord]) -> str | None:
        since = max((claim.number for claim in self.source_records if claim.handovers), default=0)
        line = mine.inherits if mine else {}
        rivals = [c for c in self.source_records if c.is_superseded and c.number >= since and c.token not in line]
        rivals += [claim for claim in still_there if claim.number >= since]
        if rivals:
            return f"the source {rivals[-1].where} still has this run; if it is no longer used, run {ADOPT} here"
        if mine is None or self._now >= mine.keeps_inherited_until:
            return None
        if mine.keeps_inherited_until == FOR_EVER:
            return f"nothing shows that this source goes on from them; if it does, run {ADOPT}"
        return f"their source may still be in use; that ends at {format_time(mine.keeps_inherited_until)}"

    def _taking_over(
        self,
        parents: Sequence[SourceRecord],
        until: float,
        keep_until: float,
        refused: Mapping[str, str],
    ) -> OwnershipStatus:
        number = 1 + max((claim.number for claim in self.source_records), default=0)
        claim = self._new_claim(
            parents, until, number=number, keeps_inherited_until=keep_until, handovers=[*self._handovers.values()]
        )
        reason = self._why_keep_inherited(claim, ()) if not self._handovers else None
        return OwnershipStatus(
            RunFilter.of([claim], self.source_records), [claim], claim, refused, why_keep_inherited=reason
        )

    def _new_claim(self, parents: Sequence[SourceRecord], until: float, **fields: object) -> SourceRecord:
        """Its token follows from the facts, so that workers which start together make the same claim."""
        inherited = RunFilter.of(parents, ()).until
        inherits = {token: min(limit, until) for token, limit in inherited.items() if token != STRAY}
        facts = self._place.host, self._place.path, fields["number"], "is_superseded" in fields, sorted(inherits)
        token = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        place = {"host": self._place.host, "path": self._place.path}
        run = parents[0].run if parents else token
        return SourceRecord.model_validate({"token": token, "run": run, "inherits": inherits} | place | fields)


def _age(claim: SourceRecord) -> tuple[int, bool, str]:
    """Orders one source's claims, oldest first."""
    return claim.number, claim.is_superseded, claim.token


def _is_twin(claim: SourceRecord, other: SourceRecord) -> bool:
    """Workers on two machines can make a claim each for one source at the same moment."""
    is_same_directory = claim.inode is not None and (claim.inode, claim.path) == (other.inode, other.path)
    return is_same_directory and claim.number == other.number


def _time_of(record: Checkpoint | Rollback) -> float:
    return record.saved_at if isinstance(record, Checkpoint) else record.forks[-1].at
