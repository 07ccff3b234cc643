"""The layout that a policy describes in `source.custom`."""

import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts.base import SaveInfo
from milepost.layouts.contents import saved_at
from milepost.layouts.flaws import broken_file, overwritten
from milepost.layouts.numbered import Numbered
from milepost.policy.source import CustomLayout

# The temporary name of a save in progress, which a wildcard in the pattern could match.
_TEMPORARY = re.compile(r"^\.|(?<![a-z])(tmp|temp|partial|incomplete)(?![a-z])", re.IGNORECASE)


class Custom(Numbered):
    """Saves whose names match the policy's pattern. The policy may also name a marker that each save writes last."""

    name = "custom"

    def __init__(self, spec: CustomLayout) -> None:
        self._spec, self.series_pattern, self.has_final_marker = spec, spec.pattern, spec.marker is not None
        self.inspects_all_entries = not self.has_final_marker
        before, after = (".*?".join(map(re.escape, part.split("*"))) for part in spec.pattern.split("{step}"))
        self._pattern = re.compile(rf"{before}(?<![0-9])([0-9]{{1,15}})(?![0-9]){after}")

    def step(self, path: Path, guessing: bool) -> int | None:
        if _TEMPORARY.search(path.name) and not _TEMPORARY.search(self._spec.pattern):
            return None
        return int(match[1]) if (match := self._pattern.fullmatch(path.name)) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        if (marker := self._spec.marker) is None:
            return super().inspect(tree, clock_slack)
        if "" in tree.files:
            return SaveInfo(saved_at(tree), f"a file cannot hold {marker}; remove spec.source.custom.marker", True)
        if marker not in tree.files:
            return SaveInfo(saved_at(tree), f"{marker} has not been written")
        tensors = (path for path, parsed in tree.parsed.items() if parsed.extents)
        flaw = broken_file(tree) or overwritten(tree, marker, tensors, clock_slack)
        return SaveInfo(saved_at(tree, marker), flaw, was_finished=True)
