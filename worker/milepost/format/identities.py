"""The records that say which source a store serves, and which other stores its policy has used."""

import hashlib

from milepost.format.checkpoint import Time, Token
from milepost.format.records import Record

FOR_EVER = 1e11
STRAY = "0" * 16
"""The `source_id` of a checkpoint that was archived by hand and is not known to belong to the store's run."""


class SourceRecord(Record):
    """Says that a source uses a store. The record with the highest number names the owner: see `planner.ownership`."""

    token: Token
    run: Token
    """The token of the run's first source record. A source that takes over from another keeps the same `run`."""
    number: int
    host: str
    """`policy <uid>` in a cluster, and otherwise the machine's name."""
    path: str
    inode: int | None = None
    """The inode of `sources/` in the workspace, which tells a source from a copy. None if that cannot be written."""
    inherits: dict[Token, Time] = {}
    """For each earlier source record, by token: the time up to which its saves count as this source's."""
    keeps_inherited_until: Time = 0
    """Until this time, the source prunes no archive that it inherited."""
    is_superseded: bool = False
    """Whether a former owner wrote this to show that it is still in use. `number` is then the new owner's."""
    handovers: list[Token] = []
    """The tokens of the `milepost adopt` calls that this record has used up, so that each works only once."""

    @property
    def rank(self) -> tuple[bool, int, str]:
        return not self.is_superseded, self.number, self.token

    @property
    def where(self) -> str:
        return " on ".join(filter(None, (self.path, self.host)))


class UsedStore(Record):
    """A store in which a policy has had archives. It lets sync warn of a store that the policy has stopped using."""

    id: str
    policy: str
    tier: str
    url: str
    source_id: Token | None = None
    left_at: Time | None = None
    """When sync first saw that no tier of the policy points at this store."""

    @property
    def token(self) -> str:
        facts = self.id, self.policy, self.tier, self.url, self.source_id, self.left_at is None
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
