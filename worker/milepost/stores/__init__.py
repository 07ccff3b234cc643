"""Stores: objects in a directory or an S3 bucket, behind one contract."""

from pathlib import Path

from milepost.errors import Invalid
from milepost.policy.loading import validate
from milepost.policy.resolver import Bucket, Location
from milepost.policy.tier import S3
from milepost.stores.base import Store
from milepost.stores.directory import DirectoryStore


def parse_location(text: str) -> Location:
    """Parses a STORE argument, which is a directory or s3://bucket/prefix."""
    scheme, separator, rest = text.partition("://")
    if not text:
        raise Invalid("the store's name is empty; give a directory or s3://bucket/prefix")
    if not separator:
        return Path(text).absolute()
    if scheme != "s3":
        raise Invalid(f"{text}: a store is a directory or s3://bucket/prefix")
    bucket, _, prefix = rest.partition("/")
    return Bucket(validate(S3, {"bucket": bucket, "prefix": prefix}))


def open_store(location: Location) -> Store:
    if isinstance(location, Path):
        return DirectoryStore(location)
    from milepost.stores.s3 import S3Store  # boto3 takes a quarter of a second to import

    return S3Store(location)
