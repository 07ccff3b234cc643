"""The base of every small stored object, and its encoding: a line of JSON, then a line with its checksum."""

import hashlib
import json
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from milepost.errors import Corrupt, Unsupported
from milepost.tensorfiles.bounded_json import count_values, is_deeper

R = TypeVar("R", bound="Record")
MAX_RECORD_BYTES, MAX_VALUES, MAX_DEPTH = 32 << 20, 1_000_000, 32
_MAX_DESCRIBED = 1000
_LIMITS = f"{MAX_RECORD_BYTES >> 20} MiB and {MAX_VALUES:,} values"


class Record(BaseModel):
    """An immutable stored object. Unknown fields are kept, so that copying a later release's record loses nothing."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="allow", frozen=True, allow_inf_nan=False
    )

    def replace(self, **changes: object) -> Self:
        """Returns a copy with these fields changed. Unlike `model_copy`, it raises TypeError for an unknown name."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=changes)

    def sealed(self) -> bytes:
        """The bytes to store. pydantic's JSON mode is not used, since it garbles file names that are not UTF-8."""
        body = json.dumps(self.model_dump(by_alias=True), separators=(",", ":")).encode()
        data = body + _seal(body)
        if not _is_within_limits(data):
            raise Unsupported(f"cannot write a record of more than {_LIMITS}")
        return data


def unseal(data: bytes, what: str) -> dict[str, Any]:
    if not _is_within_limits(data):
        raise too_large(what)
    body = data.partition(b"\n")[0]
    try:
        fields = json.loads(body) if data == body + _seal(body) else None
    except (ValueError, RecursionError):
        raise Corrupt(f"{what} is not valid: it is not JSON, or is nested too deeply") from None
    if not isinstance(fields, dict):
        raise Corrupt(f"{what} is damaged: it fails its checksum")
    if is_deeper(fields, MAX_DEPTH):
        raise Corrupt(f"{what} is not valid: it is nested too deeply")
    return fields


def too_large(what: str) -> Corrupt:
    return Corrupt(f"{what} is not valid: a record holds at most {_LIMITS}")


def parse(model: type[R], fields: dict[str, Any], what: str) -> R:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        if error.error_count() > _MAX_DESCRIBED:  # `errors()` would take a kilobyte for each
            raise Corrupt(f"{what} is not valid: {error.error_count():,} of its values are wrong") from None
        problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
        raise Corrupt(f"{what} is not valid: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def read_record(model: type[R], data: bytes, what: str) -> R:
    return parse(model, unseal(data, what), what)


def _is_within_limits(data: bytes) -> bool:
    return len(data) <= MAX_RECORD_BYTES and count_values(data) <= MAX_VALUES


def _seal(body: bytes) -> bytes:
    return b'\n{"sha256":"%s"}\n' % hashlib.sha256(body).hexdigest().encode()
