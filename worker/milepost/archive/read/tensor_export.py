"""Selects the tensors for `restore --tensors`, which writes them as one safetensors file under their saved names."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from milepost.archive.read.reader import Archive
from milepost.archive.tensors.files import ArchiveTensors
from milepost.archive.tensors.stored import StoredTensor
from milepost.archive.tensors.writing import OutputTensor, SafetensorsFile
from milepost.codec.base import Backend
from milepost.errors import Invalid, NotFound


def file_of_tensors(
    archive: Archive, backend: Backend, files: Collection[str], globs: Sequence[str]
) -> SafetensorsFile:
    """The tensors whose names match the globs, found in these files or, if none is given, in all files."""
    source = ArchiveTensors(archive, backend, with_tied_names=False)
    checkpoint, names, tensors = source.checkpoint.name, set[str](), dict[str, StoredTensor]()

    def is_wanted(name: str) -> bool:
        names.add(name)
        return matches(name, globs)

    for found in source.sets([*files] or None):
        for tensor in source.tensors(found, is_wanted):
            tensor.check(checkpoint)
            if twin := tensors.get(tensor.name):
                what = f"the tensor {tensor.name} of {checkpoint}"
                fix = "choose its file with --include, or get the model with `milepost export`"
                raise Invalid(f"{what} is in both {twin.origin} and {tensor.origin}; {fix}")
            tensors[tensor.name] = tensor
    check_globs(globs, names, checkpoint)
    return SafetensorsFile([source], [OutputTensor(name, tensor.dtype, [tensor]) for name, tensor in tensors.items()])


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def check_globs(globs: Iterable[str], names: Collection[str], checkpoint: str) -> None:
    """Raises NotFound if a glob matches no tensor's name."""
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            kinds = sorted({name.partition(".")[0] + ".*" * ("." in name) for name in names})
            raise NotFound(f"{checkpoint} has no tensor like {glob!r}; it has {', '.join(kinds[:8]) or 'none'}")
