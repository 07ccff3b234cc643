"""Resolves a policy's volume claims to directories, and its Secrets to each tier's credentials."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Generic, Self, TypeVar

from milepost.errors import Invalid, Unavailable, os_errors
from milepost.policy.fields import FieldError
from milepost.policy.models import Policy, address, check_apart
from milepost.policy.source import Source
from milepost.policy.tier import GCS, S3, Azure, BucketSettings, Tier

Settings = TypeVar("Settings", bound=BucketSettings, covariant=True)


@dataclass(frozen=True)
class Bucket(Generic[Settings]):
    """The location of a tier in any cloud, with the place of its credentials."""

    settings: Settings
    secret: Path | None = None
    """A directory with one file for each key of the Secret. Without it, the cloud's usual settings apply."""

    @property
    def name(self) -> str:
        return self.settings.container if isinstance(self.settings, Azure) else self.settings.bucket

    @property
    def prefix_parts(self) -> list[str]:
        return [part for part in self.settings.prefix.split("/") if part not in ("", ".")]

    @property
    def url(self) -> str:
        scheme = "s3" if isinstance(self.settings, S3) else "gs" if isinstance(self.settings, GCS) else "az"
        return "/".join([f"{scheme}://{self.name}", *self.prefix_parts])

    def at(self, prefix: str) -> Self:
        """Another prefix of the same bucket."""
        settings: Any = self.settings.model_copy(update={"prefix": prefix})
        return replace(self, settings=settings)

    def read_secret(self, keys: Iterable[str]) -> dict[str, str]:
        """Those of these keys that the Secret has. Call it for each request, since the kubelet rewrites the files."""
        with os_errors(f"read the Secret {self.settings.secret_name}"):
            files = {key: self.secret / key for key in keys} if self.secret else {}
            return {key: file.read_text("utf-8-sig").strip() for key, file in files.items() if file.exists()}

    def incomplete_secret(self, keys: str) -> Unavailable:
        return Unavailable(f"the Secret {self.settings.secret_name} is missing or lacks a key; it needs {keys}")


Location = Path | Bucket[BucketSettings]


@dataclass(frozen=True)
class ResolvedTier:
    """A tier, with its directory or bucket on this machine."""

    spec: Tier
    location: Location

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def key(self) -> str:
        """The key of the record that this tier has held a store. A renamed or moved tier gets a new key."""
        return f"{self.name}.{hashlib.sha256(str(address(self.spec)).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class ResolvedPolicy:
    """A policy, with the locations of its source and its tiers on this machine."""

    policy: Policy
    source: Path | None
    tiers: tuple[ResolvedTier, ...]
    parent_tiers: Callable[[], list[ResolvedTier]] = list
    """Finds the stores that `restore.from` names. Only the first start of a run needs them to be mounted."""


def resolve(policy: Policy, base: Path, mounts: Mapping[str, Path], secrets: Mapping[str, Path]) -> ResolvedPolicy:
    """Finds the source and the tiers on this machine. Local paths are relative to `base`."""
    spec = policy.spec.source
    # Outside the training pods, a policy with a pod volume has only its tiers.
    is_here = spec and (not spec.pod_volume or spec.pod_volume in mounts)
    source = _directory("source", spec, base, mounts) if spec and is_here else None
    tiers = resolve_tiers(policy, base, mounts, secrets, apart_from=source)
    return ResolvedPolicy(policy, source, tiers, partial(_parent_tiers, policy, base, mounts, secrets))


def _parent_tiers(
    policy: Policy, base: Path, mounts: Mapping[str, Path], secrets: Mapping[str, Path]
) -> list[ResolvedTier]:
    return [_tier("restore.from", tier, base, mounts, secrets) for tier in policy.parent_tiers()]


def _tier(field: str, tier: Tier, base: Path, mounts: Mapping[str, Path], secrets: Mapping[str, Path]) -> ResolvedTier:
    if tier.bucket:
        return ResolvedTier(tier, Bucket(tier.bucket, secrets.get(tier.bucket.secret_name or "")))
    return ResolvedTier(tier, _directory(field, tier, base, mounts))


def resolve_tiers(
    policy: Policy, base: Path, mounts: Mapping[str, Path], secrets: Mapping[str, Path], apart_from: Path | None = None
) -> tuple[ResolvedTier, ...]:
    directories: dict[str, PurePosixPath] = {"source": PurePosixPath(apart_from)} if apart_from else {}
    fields = {f"tiers[{position}]": tier for position, tier in enumerate(policy.spec.tiers)}
    tiers = {field: _tier(field, tier, base, mounts, secrets) for field, tier in fields.items()}
    directories |= {field: PurePosixPath(t.location) for field, t in tiers.items() if isinstance(t.location, Path)}
    try:
        check_apart(directories)
    except FieldError as error:
        raise Invalid(f"spec.{error.field}: {error}") from None
    return tuple(tiers.values())


def _directory(field: str, place: Source | Tier, base: Path, mounts: Mapping[str, Path]) -> Path:
    volume = place.volume if isinstance(place, Source) else place.claim_name
    if volume is None:
        return Path(os.path.realpath(base / os.path.expanduser(str(place.path))))
    if volume not in mounts:
        raise Invalid(f"spec.{field}.claimName: say where this volume is, with --mount {volume}=DIR")
    root = Path(os.path.realpath(mounts[volume]))
    if not root.is_dir():
        raise Invalid(f"--mount {volume}: {root} is not a directory")
    directory = Path(os.path.realpath(root / str(place.path)))
    if not directory.is_relative_to(root):
        raise Invalid(f"spec.{field}.path: a link in it leads out of the volume; name the real directory")
    return directory
