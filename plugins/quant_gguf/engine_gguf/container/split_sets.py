"""A model in one file or in several, read as one."""

from collections import Counter

from engine.plugin import CheckpointError
from engine_gguf.container.choice import list_split_set
from engine_gguf.container.files import Collection
from engine_gguf.container.header import Header, read_header
from engine_gguf.container.locate import Location


def read_headers(location: Location) -> Header:
    """The first file's metadata, and the tensors of all. Any file of a set stands for the set."""
    collection, filename = location
    filenames = list_split_set(filename)
    headers = [_read_split(collection, name, number, len(filenames)) for number, name in enumerate(filenames)]
    metadata, tensors = headers[0].metadata, [tensor for header in headers for tensor in header.tensors]
    if (stated := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise CheckpointError(
            f"{filename} in {collection.name} should come to {stated!r:.20} tensors, but {len(tensors)} were "
            "found. Download all of its files again."
        )
    if repeated := [name for name, count in Counter(each.name for each in tensors).items() if count > 1]:
        raise CheckpointError(
            f"{headers[0].files[0].name} has the tensor {repeated[0]} twice. Download or convert it again."
        )
    return Header(metadata, tensors, [file for header in headers for file in header.files])


def _read_split(collection: Collection, filename: str, number: int, count: int) -> Header:
    if (file := collection.find(filename)) is None:
        raise CheckpointError(
            f"{collection.name} has no {filename}, which is file {number + 1} of the model's {count}. "
            f"Put them all in one folder.{collection.caveat}"
        )
    header = read_header(file)
    # A merged file says that it is one of none.
    stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if stated != (number, count):
        raise CheckpointError(
            f"{file.name} has split.no={stated[0]!r:.20} and split.count={stated[1]!r:.20}, which do not "
            "fit its name. The files of a split model must keep their names, as in NAME-00001-of-00003.gguf."
        )
    return header
