"""The policy's `tiers`: directories and buckets."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from milepost.policy.fields import BucketName, Duration, FieldError, Flag, Model, ObjectName, Rate, ShortName, Url, cel
from milepost.policy.keep import Keep, KeepWeights
from milepost.policy.paths import INSIDE_CLAIM_RULE, NEEDS_CLAIM, PathText, check_inside_claim
from milepost.units import seconds

_ONE_PLACE = "a tier is a directory (claimName and path) or a bucket (s3): give exactly one"
_NEEDS_KEEP = "keepWeights does nothing in a tier that keeps every checkpoint whole: add keep, such as 'last: 1'"
_KMS_KEY = "kmsKeyId is for SSE-KMS: set encryption to aws:kms"


class S3(Model):
    """The bucket of a tier, and how to reach it."""

    model_config = ConfigDict(
        json_schema_extra=cel(("!has(self.kmsKeyId) || has(self.encryption) && self.encryption == 'aws:kms'", _KMS_KEY))
    )

    bucket: BucketName
    """The bucket, which must exist."""
    prefix: Annotated[str, Field(max_length=512)] = ""
    """Where in the bucket this tier's objects go."""
    secret_name: ObjectName | None = None
    """A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and optionally AWS_SESSION_TOKEN."""
    endpoint: Url | None = None
    """The server's URL. Left out, it is AWS."""
    region: Annotated[str, Field(max_length=64)] | None = None
    """The bucket's region."""
    ca_bundle: Annotated[str, Field(max_length=65536)] | None = None
    """PEM certificates to trust for the endpoint, in place of the usual ones."""
    path_style: Flag | None = None
    """Whether the bucket's name goes in the URL's path and not in its host. Left out, true with an endpoint."""
    storage_class: Annotated[str, Field(max_length=64)] | None = None
    """The storage class of checkpoint data. It must allow immediate reads, as STANDARD_IA and GLACIER_IR do."""
    encryption: Literal["AES256", "aws:kms"] | None = None
    """Server-side encryption of every object: AES256 is SSE-S3, and aws:kms SSE-KMS. Left out, the bucket's default."""
    kms_key_id: Annotated[str, Field(max_length=2048, pattern="^[!-~]+$")] | None = None
    """With aws:kms, the key's id, alias or ARN. Left out, the server's default key."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.ca_bundle is not None and "-----BEGIN CERTIFICATE-----" not in self.ca_bundle:
            raise FieldError("caBundle", "give the certificates' PEM text, not a path or base64")
        if self.storage_class in ("GLACIER", "DEEP_ARCHIVE"):
            raise FieldError("storageClass", "every copy is read back; use a class with immediate reads, as GLACIER_IR")
        if self.kms_key_id and self.encryption != "aws:kms":
            raise FieldError("kmsKeyId", _KMS_KEY)
        if ".." in self.prefix.split("/"):
            raise FieldError("prefix", "remove the '..'")
        return self


class Verify(Model):
    """How often a tier's copies are scrubbed."""

    every: Duration
    """Read back and decode each copy again after this time."""

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if not seconds(self.every):
            raise FieldError("every", "would never stop verifying; give a time such as 7d")
        return self


class Tier(Model):
    """A place that keeps archives: a directory or a bucket."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            ("has(self.claimName) || has(self.s3)", NEEDS_CLAIM),
            ("has(self.s3) ? !has(self.claimName) && !has(self.path) : has(self.path)", _ONE_PLACE),
            INSIDE_CLAIM_RULE,
            ("!has(self.keepWeights) || has(self.keep)", _NEEDS_KEEP),
        )
    )

    name: ShortName
    """Its name in status, events and plans. With a new one it starts afresh, even if its old store has disappeared."""
    claim_name: ObjectName | None = None
    """The PersistentVolumeClaim of a directory tier. Its file system needs hard links."""
    path: PathText | None = None
    """The tier's directory: relative to the volume's root, or without a claim to the policy file."""
    s3: Annotated[S3 | None, Field(alias="s3")] = None
    """The bucket of an object-store tier."""
    keep: Keep | None = None
    """Which checkpoints this tier holds; the rules form a union. Left out, it keeps everything."""
    keep_weights: KeepWeights | None = None
    """The same rules. What only these select is kept without its optimizer state, and cannot be resumed from."""
    undo: Duration | None = None
    """How long `milepost undelete` can bring back what is pruned or deleted here. Its space is freed after that."""
    verify: Verify | None = None
    """Checks after the one that every new copy gets."""
    max_bandwidth: Rate | None = None
    """The most that one worker reads from and writes to this tier, together, such as 500MB/s."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if (self.s3 is None) == (self.path is None) or (self.s3 and self.claim_name):
            raise ValueError(_ONE_PLACE)
        if self.claim_name and self.path:
            check_inside_claim(self.path)
        if self.keep_weights and not self.keep:
            raise FieldError("keepWeights", _NEEDS_KEEP)
        return self
