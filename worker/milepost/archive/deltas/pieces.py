"""Cuts ranges of files into pieces that each have one base to try, at the edges of tensors and of base blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from milepost.archive.chunking import BlockGroup, BlockPlan, segment_of
from milepost.archive.deltas.matching import Matcher
from milepost.archive.deltas.stored_ranges import StoredRanges
from milepost.codec.block import Segment, Transform
from milepost.codec.deltas import MAX_CHAIN
from milepost.format.deltas import BaseLink
from milepost.format.file_tree import Entry
from milepost.format.index import Kind
from milepost.tensorfiles.base import Extent

# Differences grow as the weights move on, so after this many the weights are stored whole, as a new base.
MAX_AGE = 16
_SMALLEST_DIFFERENCE_BYTES = 4096


class Place(NamedTuple):
    """A file, and what else holds the same values as some of its ranges. Shifts apply to any offset in them."""

    entry: int
    copies: tuple[tuple[int, int], ...] = ()
    """The entry and the shift of each duplicate."""
    rounded: tuple[int, int] | None = None
    """For masters, the entry of their bf16 weights, and a shift. Those lie at half of the shifted offset."""

    def with_copies(self, block: BlockPlan) -> BlockGroup:
        moved = ((entry, block.offset + shift) for entry, shift in self.copies)
        return [block, *(block._replace(entry=entry, offset=offset, kind=Kind.DUPLICATE) for entry, offset in moved)]


class DeltaPiece(NamedTuple):
    """A range of a file that is yet to be written. Without a `link`, it is stored by itself."""

    place: Place
    offset: int
    length: int
    link: BaseLink | None = None
    transform: int = 0
    """How to code it against the base if its bytes are not those, or 0."""
    seems_unchanged: bool = False
    has_fallback: bool = False
    """Whether another base is worth a try if this one turns out to differ."""

    @property
    def end(self) -> int:
        return self.offset + self.length

    def without_base(self) -> "DeltaPiece":
        return DeltaPiece(self.place, self.offset, self.length)


def split_group(group: BlockGroup) -> Iterator[tuple[DeltaPiece, BlockGroup]]:
    """Yields a group's plain block and its residual apart, each as a piece and as a group with its duplicates."""
    starts = [number for number, block in enumerate(group) if block.kind != Kind.DUPLICATE]
    for start, end in zip(starts, [*starts[1:], len(group)], strict=True):
        first, *duplicates = blocks = group[start:end]
        copies = tuple((block.entry, block.offset - first.offset) for block in duplicates)
        rounded = (group[0].entry, 2 * group[0].offset - first.offset) if start else None
        yield DeltaPiece(Place(first.entry, copies, rounded), first.offset, first.length), blocks


def against_earlier(
    whole: DeltaPiece, matcher: Matcher, earlier: StoredRanges, is_retry: bool, may_differ: bool
) -> list[DeltaPiece]:
    """Cuts up a piece, and gives each part the base that it has in the earlier archive, if any."""
    place, pieces, position = whole.place, list[DeltaPiece](), whole.offset
    for tensor, ((path, earlier_offset), seems_unchanged) in matcher.within(place.entry, whole.offset, whole.end):
        start, end = max(tensor.offset, position), min(tensor.offset + tensor.length, whole.end)
        is_weights = may_differ and not place.rounded and matcher.is_weights(place.entry, tensor)
        if start < end and (is_weights or (seems_unchanged and not is_retry)):
            _add_gap(pieces, place, position, start)
            shift, position = earlier_offset - tensor.offset, start
            for length, link in earlier.cover(path, start + shift, end + shift):
                piece = DeltaPiece(
                    place, position, length, transform=is_weights and _difference(tensor, position, length)
                )
                pieces.append(
                    _with_base(piece, link, seems_unchanged and not is_retry) if link else piece.without_base()
                )
                position += length
    _add_gap(pieces, place, position, whole.end)
    return pieces


def _difference(tensor: Extent, offset: int, length: int) -> int:
    width = segment_of(length, tensor.dtype).transform
    is_worth_it = length >= _SMALLEST_DIFFERENCE_BYTES and not (offset - tensor.offset) % width
    return {2: Transform.DIFFERENCE16, 4: Transform.DIFFERENCE32}.get(width, 0) if is_worth_it else 0


def _with_base(piece: DeltaPiece, held: BaseLink, seems_unchanged: bool) -> DeltaPiece:
    """`held` is where the earlier archive has the piece. Differences are only ever from a block without a base."""
    onward = held.base.link
    if seems_unchanged and len(held.base.chain()) <= MAX_CHAIN:
        transform, has_fallback = 0 if onward else piece.transform, bool(onward or piece.place.rounded)
        return piece._replace(link=held, transform=transform, seems_unchanged=True, has_fallback=has_fallback)
    root = onward.after(held.offset) if onward else held
    is_usable = not onward or (0 < onward.age < MAX_AGE and not root.base.link)
    fits = root.offset + piece.length <= root.base.stored.length
    return piece._replace(link=root) if piece.transform and is_usable and fits else piece.without_base()


def _add_gap(pieces: list[DeltaPiece], place: Place, start: int, end: int) -> None:
    """Adds the bytes between two matched tensors. After one that seems unchanged, they may well be too."""
    if start < end:
        before = pieces[-1] if pieces and pieces[-1].seems_unchanged and not place.rounded else None
        link = before.link.after(before.length) if before and before.link else None
        is_tried = link is not None and link.offset + end - start <= link.base.stored.length
        pieces.append(DeltaPiece(place, start, end - start, link if is_tried else None))


def against_own_weights(masters: DeltaPiece, entries: Sequence[Entry], own: StoredRanges) -> Iterator[DeltaPiece]:
    """Cuts up masters into residuals, whose bases are the bf16 weights that this part has already stored."""
    assert masters.place.rounded
    (entry, shift), position = masters.place.rounded, masters.offset
    if (position + shift) % 4 or masters.length % 4:
        yield masters
        return
    for length, link in own.cover(entries[entry].path, (position + shift) // 2, (masters.end + shift) // 2):
        piece = DeltaPiece(masters.place, position, 2 * length)
        is_usable = link and len(link.base.chain()) < MAX_CHAIN and not (position - masters.offset | 2 * length) % 4
        yield piece._replace(link=link, transform=Transform.RESIDUAL) if is_usable else piece
        position += piece.length


def with_its_weights(residual: DeltaPiece) -> BlockGroup:
    """A residual's group. Its weights are read again, which is faster than decoding them, and are not stored again."""
    assert residual.place.rounded
    (entry, shift), length = residual.place.rounded, residual.length
    weights = BlockPlan(entry, (residual.offset + shift) // 2, length // 2, [Segment(length // 2, Transform.UNCHANGED)])
    masters = BlockPlan(
        residual.place.entry, residual.offset, length, [Segment(length, Transform.RESIDUAL)], Kind.RESIDUAL
    )
    return [weights, *residual.place.with_copies(masters)]
