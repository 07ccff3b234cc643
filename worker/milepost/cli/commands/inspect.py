"""`milepost inspect`: where a checkpoint's bytes are, and what each part gained; or else its tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import click

from milepost.archive.components import Component
from milepost.archive.read.breakdown import Content, break_down, totals
from milepost.archive.read.reader import Archive
from milepost.archive.statistics.stored import lacks_statistics, tensors_of
from milepost.cli import views
from milepost.cli.options import scan_store, selecting
from milepost.cli.output import Output, subcommand
from milepost.cli.tensor_output import shape_cell, statistics_cells, tensor_json
from milepost.format.checkpoint import Checkpoint
from milepost.format.manifest import Manifest
from milepost.inventory.selection import Selector
from milepost.planner.health.verdicts import describe_verdict
from milepost.planner.inventory import verdicts_in
from milepost.planner.warnings import first_few
from milepost.repository.space import Usage
from milepost.units import ByteCounts, format_bytes

_FILES_SHOWN = 20
Rows = Iterable[tuple[Sequence[str], ByteCounts]]


@subcommand()
@click.argument("store")
@selecting
@click.option("--tensors", is_flag=True, help="List instead each tensor, with its shape, type and statistics.")
def inspect(output: Output, store: str, selector: Selector, tensors: bool) -> None:
    """Show where a checkpoint's bytes are, and what each part gained.

    It is the latest unless one is picked. Nothing is decoded.
    """
    catalog, contents = scan_store(store)
    manifest = selector.pick_copy(contents, catalog.store.url).manifest
    checkpoint, verdict = manifest.checkpoint, verdicts_in(contents).get(manifest.checkpoint.id)
    usage, others = contents.space.usage(checkpoint.id), contents.space.sharing_with(checkpoint.id)
    sharing = [copy.checkpoint for copy in views.in_order(contents) if copy.checkpoint.id in others]
    with catalog.reading(manifest):
        archive = Archive(catalog.store, manifest)
        output.say(f"{views.label_with_id(checkpoint)}: {views.compression(manifest)}")
        if checkpoint.precision:
            output.say(f"It has the optimizer's {checkpoint.precision}.")
        if manifest.has_deltas:
            output.say(_describe_usage(usage, sharing))
        if checkpoint.parent:
            output.say(f"Its run is forked from {checkpoint.parent.label}.")
        if verdict and verdict.reason:
            output.say(describe_verdict(checkpoint, verdict))
        tables = _show_tensors(output, archive) if tensors else _show_bytes(output, archive)
    shared = views.usage_json(usage) | {"sharedWith": [*map(views.identity, sharing)]}
    output.result(views.archive_json(manifest) | shared | views.health_json(verdict) | tables)


def _describe_usage(usage: Usage, sharing: list[Checkpoint]) -> str:
    names = first_few([checkpoint.label for checkpoint in sharing])
    shared = f"It shares {format_bytes(usage.shared)} with {names}" if sharing else "It shares nothing"
    return f"{shared}. Deleting it would free {format_bytes(usage.freed)}."


def _show_tensors(output: Output, archive: Archive) -> dict[str, Any]:
    tensors = [*tensors_of(archive)]
    if lacks_statistics(archive):
        output.warn(f"{archive.manifest.checkpoint.name} has no statistics in this store; `milepost verify` adds them")
    rows = [[t.extent.name or "-", t.path or "-", t.extent.dtype, shape_cell(t), *statistics_cells(t)] for t in tensors]
    output.say()
    if rows:
        output.table(["TENSOR", "FILE", "TYPE", "SHAPE", "MEAN", "LARGEST", "NAN", "INF"], rows)
    else:
        output.say("It has no tensors in a format that Milepost reads.")
    return {"tensors": [*map(tensor_json, tensors)]}


def _show_bytes(output: Output, archive: Archive) -> dict[str, Any]:
    manifest, breakdown = archive.manifest, break_down(archive).items()
    components = sorted(totals((key.content, sizes) for key, sizes in breakdown).items(), key=_by_component)
    methods = sorted(totals((key.method, sizes) for key, sizes in breakdown).items(), key=_largest_first)
    files = sorted(totals((key.path, sizes) for key, sizes in breakdown).items(), key=_largest_first)
    index = ByteCounts(0, sum(part.index_bytes for part in manifest.parts))

    by_component = [([content.component, content.dtype or "-"], sizes) for content, sizes in components]
    _show(output, manifest, ["COMPONENT", "TYPE"], [*by_component, (["index", "-"], index)])
    _show(output, manifest, ["STORED AS"], [([method], sizes) for method, sizes in methods])
    _show(output, manifest, ["FILE"], [([path], sizes) for path, sizes in _with_the_rest_as_one(files)])
    return {
        "indexBytes": index.stored,
        "components": [_json(sizes, component=c.component, dtype=c.dtype) for c, sizes in components],
        "methods": [_json(sizes, method=method) for method, sizes in methods],
        "files": [_json(sizes, path=path) for path, sizes in files],
    }


def _by_component(item: tuple[Content, ByteCounts]) -> tuple[int, int, str]:
    content, sizes = item
    return list(Component).index(content.component), -sizes.original, content.dtype or ""


def _largest_first(item: tuple[str, ByteCounts]) -> tuple[int, str]:
    return -item[1].original, item[0]


def _with_the_rest_as_one(files: list[tuple[str, ByteCounts]]) -> list[tuple[str, ByteCounts]]:
    if len(files) <= _FILES_SHOWN:
        return files
    rest = [sizes for _, sizes in files[_FILES_SHOWN - 1 :]]
    return [*files[: _FILES_SHOWN - 1], (f"{len(rest):,} more files", sum(rest, ByteCounts()))]


def _show(output: Output, manifest: Manifest, headings: list[str], rows: Rows) -> None:
    cells = [[*labels, *_cells(sizes, manifest.stored_bytes)] for labels, sizes in rows]
    output.say()
    output.table([*headings, "ORIGINAL", "STORED", "RATIO", "OF THE ARCHIVE"], cells)


def _cells(sizes: ByteCounts, archive_bytes: int) -> list[str]:
    ratio = sizes.ratio if sizes.original else "-"
    return [format_bytes(sizes.original), format_bytes(sizes.stored), ratio, f"{sizes.stored / archive_bytes:.1%}"]


def _json(sizes: ByteCounts, **labels: str | None) -> dict[str, Any]:
    return {**labels, "originalBytes": sizes.original, "storedBytes": sizes.stored}
