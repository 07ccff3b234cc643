"""Does one worker's share of writing, copying or checking a copy. The last share returns the manifest."""

from milepost.archive.copier import copy_share, packs_in
from milepost.archive.shares import Share, Task
from milepost.archive.transfer import Transfer
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.file_writer import write_part
from milepost.format.manifest import Checkpoint, Manifest, Part
from milepost.policy.models import Algorithm
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy
from milepost.repository.transaction import Transaction


class Crew:
    def __init__(self, transfer: Transfer, share: Share) -> None:
        self._transfer, self._share = transfer, share

    def archive(
        self, catalog: Catalog, checkpoint: Checkpoint, source: FileSource, algorithm: Algorithm, old: Manifest | None
    ) -> Manifest | None:
        backend, share, tree = self._transfer.backend, self._share, source.tree

        def write(transaction: Transaction) -> list[Part]:
            with self._transfer.progress(f"archive {checkpoint.name}", tree.size // share.of) as advance:
                part = write_part(transaction, source, backend, backend.coding(algorithm), advance, share)
            tree.check_unchanged()
            return [part]

        # The ctimes tell files that were rewritten under their old mtimes. Inode numbers can differ between nodes.
        ctimes = [tree.inodes[n].ctime_ns for n, entry in enumerate(tree.entries) if entry.kind == "file"]
        task = Task(catalog, checkpoint, share.of, "archive", old and old.copy_id, ctimes)
        task.deliver(share.number, backend, write)
        return task.commit(old)

    def copy(self, origin: Catalog, manifest: Manifest, target: Catalog, old: Manifest | None) -> Manifest | None:
        def write(transaction: Transaction) -> list[Part]:
            with self._transfer.reading("copy", origin, manifest) as (archive, advance):
                return copy_share(archive, transaction, self._share, advance)

        task = Task(target, manifest.checkpoint, self._share.of, "copy", old and old.copy_id, manifest.copy_id)
        task.deliver(self._share.number, self._transfer.backend, write)
        return task.commit(old, like=manifest)

    def verify(self, catalog: Catalog, copy: Copy) -> Manifest | None:
        backend, manifest = self._transfer.backend, copy.manifest

        def check(_: Transaction) -> list[Part]:
            with self._transfer.reading("verify", catalog, manifest) as (archive, advance):
                archive.verify(backend, advance, packs_in(self._share, archive))
            return []

        last_check = copy.damaged_at or copy.verified_at  # Shares that passed before it do not count.
        task = Task(catalog, copy.checkpoint, self._share.of, "verify", manifest.copy_id, last_check)
        task.deliver(self._share.number, backend, check)
        if len(task.delivered()) < self._share.of:
            return None
        catalog.record_check(manifest, damage=None)
        task.clear()
        return manifest
