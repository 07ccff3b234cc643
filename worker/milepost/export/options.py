"""What a user may ask of an export."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.errors import Invalid

DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "float32": "float32"}
DTYPES |= {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class ExportOptions:
    """The options of `milepost export`, under their names."""

    dtype: str | None = None
    config: Path | None = None
    rename: Sequence[str] = ()
    include: Sequence[str] = ()
    tensors: Sequence[str] = ()
    max_shard_bytes: int | None = None

    def __post_init__(self) -> None:
        self.rename_rules()

    def rename_rules(self) -> list[tuple[re.Pattern[str], str]]:
        rules = []
        for rule in self.rename:
            pattern, _, replacement = rule.rpartition("=")
            try:
                if not pattern:
                    raise re.error("write it as REGEX=REPLACEMENT, such as '^backbone\\.=model.'")
                (compiled := re.compile(pattern)).sub(replacement, "")
            except (re.error, IndexError) as error:
                raise Invalid(f"--rename {rule}: {error}") from None
            rules.append((compiled, replacement))
        return rules
