"""Where a link's parts lie, and opening each when it is first needed."""

import posixpath
from collections.abc import Callable
from typing import TypeVar

from tastore._engine.store import Store, open_store
from tastore._engine.view import View
from tastore._folders.folder import Folder
from tastore._folders.local import LocalFolder
from tastore._folders.objects.folder import RemoteFolder
from tastore._format.link import Part, Version
from tastore._format.manifest import IsLinkError, Manifest
from tastore._model.errors import ArrayNotFoundError, CorruptionError, InvalidArgumentError
from tastore._model.locations import is_url, split_url
from tastore._platform.pools import Cache, Pool, descriptor_limit

T = TypeVar("T")

_OPEN_PARTS = Pool(descriptor_limit)


class PartError(CorruptionError):
    """A part is no longer what a link lists."""


def relative_path(link: str, part: str) -> str:
    """Return a part's path from a link. Raises unless both are local, or in one bucket."""
    (root, start), (part_root, path) = _split(link), _split(part)
    if root != part_root:
        raise InvalidArgumentError(
            f"Cannot link {part} into {link}: a link and its parts must all be local paths, or all "
            "be in one bucket. Bring the part there with tastore.copy."
        )
    relative = posixpath.relpath(path, start)
    try:
        relative.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"Cannot link {part!r}: its name is not UTF-8.") from None
    return relative


def part_folder(link: Folder, path: str) -> Folder:
    """Return a part's folder, which is local or in the link's bucket, whatever `path` says."""
    absolute = posixpath.normpath(f"{_split(link.location)[1].rstrip('/')}/{path}")
    if isinstance(link, RemoteFolder):
        return RemoteFolder(link.bucket, absolute.strip("/"))
    return LocalFolder(absolute)


def part_location(link: Folder, part: Part) -> str:
    location = part_folder(link, part.path).location
    return location if part.field is None else f"{location}/{part.field}"


def _split(location: str) -> tuple[str, str]:
    if not is_url(location):
        return "", location
    root, prefix = split_url(location)
    return root, f"/{prefix}"


class Parts:
    """The parts of one version of a link, by number."""

    def __init__(self, folder: Folder, version: Version) -> None:
        self.folder, self._version = folder, version
        self._opened: Cache[int, tuple[Store, int | None]] = Cache()

    def store(self, part: int) -> Store:
        """Return a part, open. Raises PartError if it is missing, or has been made anew."""
        return (self._opened.get(part) or self._open(part))[0]

    def read(self, part: int, column: int, reading: Callable[[View], T]) -> T:
        """Like `Store.read`, on what is `column` to the link. Raises PartError for all damage."""
        try:
            store, field = self._opened.get(part) or self._open(part)
            return store.read(lambda view: reading(view.of(column if field is None else field)))
        except PartError:
            raise
        except (ArrayNotFoundError, IsLinkError):
            self._opened.pop(part, None)  # It may be put back.
            raise self.changed(part, "has been deleted, moved or made anew") from None
        except CorruptionError as error:
            raise self.damaged(part, error) from None

    def changed(self, part: int, problem: str) -> PartError:
        return PartError(
            f"{self._subject(part)} {problem}. Put back the part that was linked, or link the "
            'parts as they are now with if_exists="replace".'
        )

    def damaged(self, part: int, cause: CorruptionError) -> PartError:
        return PartError(f"{self._subject(part)} cannot be read. {cause}")

    def _subject(self, part: int) -> str:
        location = part_location(self.folder, self._version.part(part))
        return f"The part {location} of the link {self.folder.location}"

    def _open(self, number: int) -> tuple[Store, int | None]:
        part = self._version.part(number)
        try:
            store = open_store(part_folder(self.folder, part.path))
        except (ArrayNotFoundError, IsLinkError):
            raise self.changed(number, "is missing") from None
        if store.manifest.uuid != part.uuid:
            raise self.changed(number, "has been made anew")
        names, columns = store.manifest.column_folders, store.manifest.columns
        field = names.index(part.field) if part.field in names else None
        found = columns if field is None else columns[field : field + 1]
        if list(map(_form, found)) != list(map(_form, self._version.manifest.columns)):
            raise self.changed(number, "is not of the link's dtype or layout")
        return _OPEN_PARTS.keep(self._opened, number, (store, field))


def _form(column: Manifest) -> tuple[object, ...]:
    return column.dtype, column.width
