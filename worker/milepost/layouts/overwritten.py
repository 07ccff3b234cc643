"""Finds the checkpoint of a trainer that saves under one name every time, such as `ckpt.pt` or `last.pt`."""

from collections.abc import Sequence

from milepost.format.checkpoint import Checkpoint
from milepost.layouts import roles
from milepost.layouts.contents import holds_optimizer
from milepost.layouts.listing import SourceEntry
from milepost.layouts.names import has_rank, number_in
from milepost.layouts.outline import ONE_SAVE_SECONDS
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX
from milepost.units import is_printable


def overwritten_save(entries: Sequence[SourceEntry], last: Checkpoint | None) -> list[str]:
    """Returns the paths of that checkpoint, beginning with the one that names it. Empty if there is none.

    The evidence is a name such as `last` or `ckpt`, optimizer state, or an earlier archive. A model without any, such
    as a lone `model.pt`, may be a result or an input, and is kept as a run file instead.
    """
    archived = last.paths if last else []
    usable = [entry for entry in entries if _may_be_state(entry)]
    models = [entry for entry in usable if entry.usage.has_model and entry.usage.is_counted_in_full]
    words = (roles.LAST, roles.CHECKPOINT)
    unnumbered = [e for e in models if roles.LAST.search(e.name) or e.path in archived or not number_in(e.name)]
    named = [entry for entry in unnumbered if any(word.search(roles.stem_of(entry.name)) for word in words)]
    evidence = named or [entry for entry in unnumbered if entry.path in archived or holds_optimizer(entry)]
    whole_states = [entry for entry in evidence if not (roles.is_state(entry.name) or has_rank(entry.name))]
    if not named and len(whole_states) > 1:  # Several full training states belong to separate experiments.
        evidence = [entry for entry in evidence if entry.path in archived]
    if not evidence:
        return []

    def preference(entry: SourceEntry) -> tuple[bool, ...]:
        says = (bool(word.search(entry.name)) for word in (*words, roles.MODEL))
        return [entry.path] == archived[:1], not roles.is_state(entry.name), *says

    def is_of_the_newest_save(entry: SourceEntry) -> bool:
        # A trainer may alternate between names, such as ckpt_a.pt and ckpt_b.pt. Each is then a separate save.
        is_known_part = (len(archived) > 1 and entry.path in archived) or has_rank(entry.name)
        return is_known_part or entry.usage.written_at >= newest - ONE_SAVE_SECONDS

    newest = max(entry.usage.written_at for entry in evidence)
    recent = list(filter(is_of_the_newest_save, evidence))
    first = max(recent, key=preference)
    beside = [entry for entry in usable if entry.parent == first.parent]
    if word := next((word for word in words if word.search(roles.stem_of(first.name))), None):
        parts = [e for e in beside if (e in recent and word.search(roles.stem_of(e.name))) or _has_stem_of(e, first)]
        parts += [e for e in beside if roles.is_state(e.name) and (e in models or e.kind == "file")]
    elif first.kind == "directory" and not (roles.is_state(first.name) or roles.MODEL.fullmatch(first.name)):
        parts = []
    else:
        parts = [entry for entry in beside if _is_named_as_a_part(entry)]
    parts.append(first)
    return list(dict.fromkeys(entry.path for entry in sorted(parts, key=preference, reverse=True)))


def _may_be_state(entry: SourceEntry) -> bool:
    *directories, name = entry.path.split("/")
    is_input_or_output = roles.BEST_OR_FINAL.search(name) or roles.INPUT.search(name) or roles.is_result(name)
    is_other = is_input_or_output or roles.is_temporary(name) or roles.number_of_copy(name) is not None
    is_in_place = all(roles.is_for_checkpoints(directory) for directory in directories)
    is_plain = entry.kind in ("file", "directory") and is_printable(entry.path)
    return is_plain and is_in_place and not is_other and (name == METADATA or not roles.is_kept_copy(name))


def _has_stem_of(entry: SourceEntry, first: SourceEntry) -> bool:
    return entry.name.startswith(f"{roles.stem_of(first.name)}.")


def _is_named_as_a_part(entry: SourceEntry) -> bool:
    if entry.name == METADATA or entry.name.endswith(SHARD_SUFFIX):
        return True
    is_tensors = entry.usage.has_model or roles.may_hold_tensors(entry.name) or not roles.has_known_suffix(entry.name)
    return roles.is_state(entry.name) or (is_tensors and bool(roles.MODEL.search(entry.name) or has_rank(entry.name)))
