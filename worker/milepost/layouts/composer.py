"""The layout of MosaicML's Composer."""

import re
from contextlib import suppress
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts import trackers
from milepost.layouts.base import Layout, ResumeChanges, ResumeContext, SaveInfo
from milepost.layouts.contents import saved_at
from milepost.layouts.dcp import Dcp
from milepost.layouts.flaws import broken_file
from milepost.policy.source import COMPOSER_ROTATES
from milepost.stores.files import names_in

_NAME = re.compile(r"ep\d+-ba(\d{1,15})(-rank\d+(\.(pt|tar|tgz|gz|bz2|lz4|lzma|lzo|xz|zst))+)?")
_LATEST = "latest-rank0.pt"


class Composer(Layout):
    """Files such as `ep1-ba500-rank0.pt` or DCP directories such as `ep1-ba500/`, then the link `latest-rank0.pt`."""

    name = "composer"
    trackers, series_pattern = (_LATEST,), "ep#-ba#"

    def step(self, path: Path, guessing: bool) -> int | None:
        match = _NAME.fullmatch(path.name)
        return int(match[1]) if match and path.is_dir() != bool(match[2]) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        if "" not in tree.files:
            return Dcp().inspect(tree, clock_slack)
        return SaveInfo(saved_at(tree), broken_file(tree) if tree.size else "it is empty")

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        """Waits for the `latest` link for a tar or compressed file, which does not show whether it is whole."""
        if "" not in tree.files or tree.parsed[""].extents or tree.parsed[""].flaw:
            return None
        steps = {}
        for name in names_in(tree.root.parent):
            with suppress(OSError):
                if name.startswith("latest") and (match := _NAME.fullmatch(tree.root.with_name(name).readlink().name)):
                    steps[name] = int(match[1])
        link = max(steps, key=steps.__getitem__, default=_LATEST)
        return trackers.not_reached(tree, step, link, steps.get(link), [""], clock_slack)

    def why_must_stay(self, name: str) -> str | None:
        return COMPOSER_ROTATES

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        has_a_link = context.pointers or any(name.startswith("latest") for name in names_in(context.directory))
        return ResumeChanges(pointers=context.pointers if has_a_link else {_LATEST: "link"})
