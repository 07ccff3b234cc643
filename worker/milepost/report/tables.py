"""The page's tables. On a narrow screen each row becomes a card, so every cell carries its column's name."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from milepost.report import wording
from milepost.report.facts import CopyFacts, PlaceFacts, ReportFacts, RunFacts, SaveFacts, State
from milepost.report.markup import Content, join, tag
from milepost.units import ByteCounts, format_bytes

_ROWS_UNFOLDED, _MOST_ROWS = 12, 200
HEALTH_STYLES = {None: "", "ok": "", "suspect": "warn", "diverged": "bad"}
_FIGURES = {"Checkpoints", "Step", "Original", "Stored", "Ratio", "Saving"}


def _table(header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    styles = ["figure" * (name in _FIGURES) for name in header]
    head = tag("tr", (tag("th", name, css=css) for name, css in zip(header, styles, strict=True)))
    body = []
    for row in rows:
        cells = zip(row, header, styles, strict=True)
        body.append(tag("tr", (tag("td", cell, css=css, data_name=name) for cell, name, css in cells)))
    return tag("div", tag("table", tag("thead", head), tag("tbody", body)), css="table")


def _newest(save: SaveFacts | None, now: float) -> Content:
    if save is None:
        return "none"
    return tag("div", save.checkpoint.name, tag("small", f"saved {wording.age(save.checkpoint.saved_at, now)}"))


def runs(report: ReportFacts) -> Markup:
    def row(number: int, run: RunFacts) -> list[Content]:
        damaged = sum(save.damaged for save in run.saves)
        counts = [
            (len(run.errors), "error", "bad"),
            (damaged, "damaged checkpoint", "bad"),
            (len(run.warnings), "warning", "warn"),
            (len(run.pending), "pending action", ""),
        ]
        notes = [tag("div", wording.counted(count, noun), css=css) for count, noun, css in counts if count]
        if (judged := run.newest_judged) and judged.is_bad:
            notes.insert(0, tag("div", judged.health, css=HEALTH_STYLES[judged.health]))
        link, newest = tag("a", run.name, href=f"#run-{number}"), _newest(run.newest_archived, report.now)
        sizes = format_bytes(run.sizes.stored), format_bytes(run.sizes.saved)
        return [link, newest, tag("div", notes or "nothing to do"), f"{len(run.saves):,}", *sizes]

    header = ["Run", "Newest archive", "State", "Checkpoints", "Stored", "Saving"]
    return _table(header, (row(number, run) for number, run in enumerate(report.runs)))


def places(run: RunFacts, now: float) -> Markup:
    def row(place: PlaceFacts) -> list[Content]:
        name = tag("div", place.label, tag("small", place.location))
        if not place.readable:
            return [name, tag("span", "cannot be read", css="bad"), None, None, None, None]
        held = run.held_in(place)
        sizes = sum((save.places[place.tier].sizes for save in held), ByteCounts())
        figures = f"{len(held):,}", format_bytes(sizes.original), format_bytes(sizes.stored), sizes.ratio
        return [name, _newest(run.newest_in([place]), now), *figures]

    return _table(["Place", "Newest", "Checkpoints", "Original", "Stored", "Ratio"], map(row, run.places))


def checkpoints(run: RunFacts) -> Markup:
    newest_first = run.saves[::-1]
    notable = [save for save in newest_first[_MOST_ROWS:] if save.damaged or save.pinned or save.is_bad]
    listed = newest_first[:_MOST_ROWS] + sorted(notable, key=lambda s: (not s.damaged, not s.pinned))[:_MOST_ROWS]
    header = ["Checkpoint", "Step", "Saved, UTC", "Original", "Health", *(place.label for place in run.places)]
    rows = [_checkpoint(save, run.places) for save in listed]
    parts = [_table(header, rows[:_ROWS_UNFOLDED])]
    if rest := rows[_ROWS_UNFOLDED:]:
        parts.append(tag("details", tag("summary", f"{len(rest):,} more"), _table(header, rest)))
    if left_out := len(run.saves) - len(listed):
        more = f"Not listed: {wording.counted(left_out, 'older checkpoint')}. "
        parts.append(tag("p", more, tag("code", "milepost list"), " gives them all.", css="note"))
    return join(parts)


def _checkpoint(save: SaveFacts, columns: Sequence[PlaceFacts]) -> list[Content]:
    c = save.checkpoint
    notes = {"pinned": save.pinned, "abandoned": save.abandoned, "incomplete": c.flaw, "weights only": c.weights_of}
    notes["compact, not exact"] = c.compact_of
    chips = [(" ", tag("span", note, css="chip")) for note, applies in notes.items() if applies]
    name = tag("div", c.name, chips, tag("small", c.id + f", timeline {c.timeline}" * (c.timeline > 1), css="id"))
    facts = "-" if c.step is None else f"{c.step:,}", tag("time", wording.format_moment(c.saved_at))
    copies = (_copy_cell(save.places.get(place.tier)) for place in columns)
    return [name, *facts, format_bytes(c.original_bytes), _health_cell(save), *copies]


def _health_cell(save: SaveFacts) -> Content:
    if save.verdict is None:
        return None
    word = tag("span", save.health, css=f"state {HEALTH_STYLES[save.health]}".strip())
    return tag("div", word, save.verdict.reason and tag("small", save.verdict.reason, css="reason"))


def _copy_cell(copy: CopyFacts | None) -> Content:
    if copy is None:
        return None
    state, decision = copy.state, copy.decision
    size = "" if state is State.RAW else f", {format_bytes(copy.sizes.stored)}"
    why = tag("small", "to be removed: " * (not decision.keep), ", ".join(decision.reasons)) if decision else None
    shared = None
    if (usage := copy.usage) and usage.shared:
        shared = tag("small", f"shares {format_bytes(usage.shared)}; deleting it frees {format_bytes(usage.freed)}")
    return tag("div", tag("span", tag("i", css=state.name.lower()), state.value + size, css="state"), shared, why)
