"""The keys of a store's objects. An object with any other key is not Milepost's, and is left alone."""

import re
from collections.abc import Iterable

from milepost.format.checkpoint import TOKEN
from milepost.format.manifest import PackRun

MARKER, SCRUB = "milepost-store.json", "scrub.json"
MANIFESTS, DATA, PINS, RECEIPTS, LEASES, KNOWN = "manifests", "data", "pins", "receipts", "leases", "known"
ROLLBACKS, ANNOTATIONS, SHARES, GANG = "rollbacks", "annotations", "shares", "gang"
SOURCES, STORES, DELETED, CACHE, LOG = "sources", "stores", "deleted", "cache", "log"
SHARED, REFERENCES, DAMAGED = "shared", "references", "damaged"
LAST_RELEASE = f"{REFERENCES}/last-release"

MANIFEST_KEY = re.compile(rf"{MANIFESTS}/({TOKEN})\.json")
DATA_KEY = re.compile(rf"{DATA}/({TOKEN})/({TOKEN})/(index|statistics|\d+\.pack)")
SHARED_KEY = re.compile(rf"{SHARED}/({TOKEN})/({TOKEN})/({TOKEN})\.(\d+)\.pack")
REFERENCE_KEY = re.compile(rf"{REFERENCES}/({TOKEN})\.({TOKEN})\.json")
DAMAGED_KEY = re.compile(rf"{DAMAGED}/({TOKEN})\.({TOKEN})\.({TOKEN})\.(\d+)\.json")
PIN_KEY = re.compile(rf"{PINS}/({TOKEN})\.json")
RECEIPT_KEY = re.compile(rf"{RECEIPTS}/({TOKEN})\.({TOKEN})\.(good|damaged)\.json")
KNOWN_KEY = re.compile(rf"{KNOWN}/[^/]+\.[0-9a-f]{{12}}")
LEASE_KEY = re.compile(rf"{LEASES}/({TOKEN})\.{TOKEN}\.(read|write)\.json")
RECORD_KEY = re.compile(rf"({ROLLBACKS}|{ANNOTATIONS}|{SOURCES}|{STORES})/{TOKEN}\.json")
DELETED_KEY = re.compile(rf"{DELETED}/({TOKEN})\.{TOKEN}\.json")
LOG_KEY = re.compile(rf"{LOG}/{TOKEN}\.({TOKEN}|source|damaged)\.json")
SHARE_KEY = re.compile(rf"{SHARES}/{TOKEN}/{TOKEN}/\d+\.json")
CACHE_KEY = re.compile(rf"{CACHE}/{TOKEN}\.zst")
STAGED_KEY = re.compile(rf"tmp/{TOKEN}\.staged")


def manifest(checkpoint: str) -> str:
    return f"{MANIFESTS}/{checkpoint}.json"


def data(checkpoint: str) -> str:
    return f"{DATA}/{checkpoint}"


def index(checkpoint: str, part: str) -> str:
    return f"{DATA}/{checkpoint}/{part}/index"


def statistics(checkpoint: str, part: str) -> str:
    return f"{DATA}/{checkpoint}/{part}/statistics"


def pack(checkpoint: str, part: str, number: int) -> str:
    return f"{DATA}/{checkpoint}/{part}/{number}.pack"


def shared_pack(checkpoint: str, part: str, origin: str, number: int) -> str:
    """A pack of a part with deltas. It may outlive its manifest, so it lies where the first release never looks."""
    return f"{SHARED}/{checkpoint}/{part}/{origin}.{number}.pack"


def shared_packs(runs: Iterable[PackRun]) -> set[str]:
    return {shared_pack(run.id, run.part, run.origin, number) for run in runs for number in run.numbers}


def shared(checkpoint: str) -> str:
    return f"{SHARED}/{checkpoint}"


def reference(checkpoint: str, part: str) -> str:
    return f"{REFERENCES}/{checkpoint}.{part}.json"


def damaged(pack: str) -> str:
    """The record that the shared pack with this key is damaged."""
    return f"{DAMAGED}/{'.'.join(pack.split('/')[1:]).removesuffix('.pack')}.json"


def shares(checkpoint: str, task: str) -> str:
    return f"{SHARES}/{checkpoint}/{task}"


def pin(checkpoint: str) -> str:
    return f"{PINS}/{checkpoint}.json"


def receipt(checkpoint: str, copy: str, good: bool) -> str:
    return f"{RECEIPTS}/{checkpoint}.{copy}.{'good' if good else 'damaged'}.json"


def lease(checkpoint: str, holder: str, writing: bool) -> str:
    return f"{LEASES}/{checkpoint}.{holder}.{'write' if writing else 'read'}.json"


def record(directory: str, token: str) -> str:
    return f"{directory}/{token}.json"


def deleted(checkpoint: str, copy: str) -> str:
    return f"{DELETED}/{checkpoint}.{copy}.json"


def log_entry(checkpoint: str, copy: str) -> str:
    return f"{LOG}/{checkpoint}.{copy}.json"


def cache_segment(token: str) -> str:
    return f"{CACHE}/{token}.zst"


def known(tier_key: str) -> str:
    return f"{KNOWN}/{tier_key}"
