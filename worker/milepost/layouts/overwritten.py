"""Finds the checkpoint of a trainer that saves under one name every time, such as `ckpt.pt` or `last.pt`."""

from collections.abc import Sequence

from milepost.archive.manifest import Checkpoint
from milepost.formats.dcp import METADATA, SHARD_SUFFIX
from milepost.layouts import roles
from milepost.layouts.contents import holds_optimizer
from milepost.layouts.listing import Listed
from milepost.layouts.names import has_rank


def overwritten_save(entries: Sequence[Listed], last: Checkpoint | None) -> list[str]:
    """Its paths, with the one that names it first. Empty if nothing shows that training resumes from any entry.

    A model without such evidence, as `model.pt` alone is, may be a result or an input, and is kept as a run file.
    """
    archived = last.paths if last else []
    usable = [entry for entry in entries if _may_be_state(entry)]
    models = [entry for entry in usable if entry.usage.has_model and entry.usage.is_counted_in_full]
    named = [entry for entry in models if roles.LAST.search(entry.name) or roles.CHECKPOINT.search(entry.name)]
    evidence = [entry for entry in models if entry.path in archived] or named or [*filter(holds_optimizer, models)]
    if not evidence:
        return []

    def fitness(entry: Listed) -> tuple[bool, ...]:
        words = (roles.LAST, roles.CHECKPOINT, roles.MODEL)
        return (
            [entry.path] == archived[:1],
            not roles.is_state(entry.name),
            *(bool(w.search(entry.name)) for w in words),
        )

    first = max(evidence, key=fitness)
    beside = [entry for entry in usable if entry.parent == first.parent]
    if word := next((word for word in (roles.LAST, roles.CHECKPOINT) if word.search(roles.stem_of(first.name))), None):
        parts = [e for e in beside if word.search(roles.stem_of(e.name)) and (e in models or _has_stem_of(e, first))]
        parts += [entry for entry in beside if entry in models and roles.is_state(entry.name)]
    elif first.kind == "directory" and not (roles.is_state(first.name) or roles.MODEL.fullmatch(first.name)):
        parts = [first]
    else:
        parts = [entry for entry in beside if entry is first or _is_named_for_its_part(entry)]
    return list(dict.fromkeys(entry.path for entry in sorted(parts, key=fitness, reverse=True)))


def _may_be_state(entry: Listed) -> bool:
    *directories, name = entry.path.split("/")
    is_other = roles.is_temporary(name) or roles.KEPT.search(name) or roles.INPUT.search(name) or roles.is_result(name)
    is_in_place = all(roles.is_for_checkpoints(directory) for directory in directories)
    is_plain = entry.kind in ("file", "directory") and entry.path.isprintable()
    return is_plain and is_in_place and not is_other and (name == METADATA or not roles.is_set_apart(name))


def _has_stem_of(entry: Listed, first: Listed) -> bool:
    return entry.name.startswith(f"{roles.stem_of(first.name)}.")


def _is_named_for_its_part(entry: Listed) -> bool:
    if entry.name == METADATA or entry.name.endswith(SHARD_SUFFIX):
        return True
    is_tensors = entry.usage.has_model or roles.may_hold_tensors(entry.name)
    return roles.is_state(entry.name) or (is_tensors and bool(roles.MODEL.search(entry.name) or has_rank(entry.name)))
