"""The records that say which source a store serves, and which other stores its policy has used."""

import hashlib

from milepost.format.manifest import Time, Token
from milepost.format.records import Record

FOR_EVER = 1e11
STRAY = "0" * 16
"""In place of a claim, on a checkpoint that was archived by hand and is not known to be the run's."""


class SourceRecord(Record):
    """A source's id, and its claim on the stores. The claim with the highest number owns them."""

    token: Token
    run: Token
    """The token of the first claim in its line. A source that takes over from another has the same."""
    number: int
    host: str
    """`policy <uid>` in a cluster, and otherwise the machine's name."""
    path: str
    inode: int | None = None
    """The inode of `sources/` in the workspace, which tells a source from a copy. None if that cannot be written."""
    at: Time
    inherits: dict[Token, Time] = {}
    """The earlier claims whose checkpoints are this source's too, each with the time of the last such save."""
    keeps_inherited_until: Time = 0
    is_superseded: bool = False
    """Whether it only says that a former owner is still in use. It has the number of the claim that replaced that."""
    handovers: list[Token] = []
    """The tokens of the `milepost adopt` calls that this claim has used, so that each is used once."""

    @property
    def rank(self) -> tuple[bool, int, str]:
        return not self.is_superseded, self.number, self.token

    @property
    def where(self) -> str:
        return " on ".join(filter(None, (self.path, self.host)))


class UsedStore(Record):
    """A store in which a policy has had archives."""

    id: str
    policy: str
    tier: str
    url: str
    source_id: Token | None = None
    left_at: Time | None = None
    """When the policy was first seen to reach it no longer."""

    @property
    def token(self) -> str:
        facts = self.id, self.policy, self.tier, self.url, self.source_id, self.left_at is None
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
