"""Building blocks of the resource models. Each constraint here also reaches the generated CRDs."""

import difflib
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from milepost.units import DURATION_PATTERN, RATE_PATTERN

GROUP = "milepost.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
EMPTY_KEEP = "keep has no rule: add one, such as 'last: 3', or remove keep to keep everything"
EMPTY_KEEP_COMPACT = "keepCompact has no rule: add one, such as 'everySteps: 500', or remove it"
EMPTY_KEEP_WEIGHTS = "keepWeights has no rule: add one, such as 'everySteps: 500', or remove it"

KEEP_SECTIONS = {"keep": EMPTY_KEEP, "keepCompact": EMPTY_KEEP_COMPACT, "keepWeights": EMPTY_KEEP_WEIGHTS}
"""The fields that hold keep rules, from the one that keeps most of a checkpoint, each with its error if it is empty."""


class Model(BaseModel):
    """A section of a resource. Docstrings under fields become the descriptions that `kubectl explain` shows."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = {str(field.alias).lower(): str(field.alias) for field in cls.model_fields.values()}
            for name in data:
                if name not in known.values():
                    close = difflib.get_close_matches(str(name).lower(), known, n=1)
                    fix = f"did you mean {known[close[0]]!r}?" if close else f"use {', '.join(known.values())}"
                    raise FieldError(str(name), f"unknown field; {fix}")
            for name, complaint in KEEP_SECTIONS.items():
                if data.get(name, ...) is None:
                    raise FieldError(name, complaint)
        return data


class FieldError(ValueError):
    """A validation error that names the field at fault, relative to the model that raises it."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    """Schema extras that make the API server check each (rule, message)."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def _text(pattern: str, max_length: int, fix: str) -> tuple[BeforeValidator, WithJsonSchema]:
    def check(value: Any) -> Any:
        if not isinstance(value, str) or len(value) > max_length or not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not valid; {fix}")
        return value

    # A CEL rule rather than `pattern`, so that the API server gives the fix and not a regular expression.
    schema = {"type": "string", "maxLength": max_length, **cel((f"self.matches(r'{pattern}')", fix))}
    return BeforeValidator(check), WithJsonSchema(schema)


_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME_FIX = "use lower-case letters, digits and '-'"
_RUN_PATTERN_FIX = "give a glob for the runs' directories, such as * or ft-*/checkpoints"

Duration = Annotated[str, *_text(DURATION_PATTERN, 32, "write a duration with its unit, such as 90s, 1h30m or 7d")]
Rate = Annotated[str, *_text(RATE_PATTERN, 32, "write a rate in bytes, such as 500MB/s or 1.5GiB/s")]
ShortName = Annotated[str, *_text(f"^{_LABEL}$", 63, _NAME_FIX)]
ObjectName = Annotated[str, *_text(rf"^{_LABEL}(\.{_LABEL})*$", 253, _NAME_FIX)]
ResourceName = Annotated[str, *_text(rf"^{_LABEL}(\.{_LABEL})*$", 63, f"{_NAME_FIX}, 63 at most")]
BucketName = Annotated[str, *_text("^[A-Za-z0-9._-]+$", 255, "give the bucket's name alone, without s3:// or a prefix")]
GcsBucketName = Annotated[
    str,
    *_text("^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$", 222, "give the bucket's lower-case name, without gs:// or a prefix"),
]
AccountName = Annotated[str, *_text("^[a-z0-9]+$", 24, "give the storage account's lower-case name, and not its URL")]
ContainerName = Annotated[
    str, *_text(f"^{_LABEL}$", 63, "give the container's lower-case name, without az:// or a prefix")
]
Url = Annotated[str, *_text("^https?://[^/@ ]+(/[^ ]*)?$", 512, "give an http:// or https:// URL without credentials")]
ExtendedResource = Annotated[
    str, *_text("^[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*$", 253, "give a resource such as nvidia.com/gpu")
]
RunName = Annotated[str, *_text("^[^./][^/]*$", 255, "give the name of the run's directory")]
RunPattern = Annotated[str, *_text("^[^./][^/]*(/[^./*?[][^/*?[]*)*/?$", 255, _RUN_PATTERN_FIX)]
Count = Annotated[int, Field(strict=True, ge=1, le=2**53)]
Natural = Annotated[int, Field(strict=True, ge=0, le=2**53)]
Flag = Annotated[bool, Field(strict=True)]
