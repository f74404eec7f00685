"""From a path or a URL to its folder."""

from tastore._folders.folder import Folder
from tastore._folders.local import LocalFolder
from tastore._folders.objects.bucket import Bucket
from tastore._folders.objects.folder import RemoteFolder
from tastore._model.locations import PathLike, StorageOptions, is_url, local_location, split_url


def remote_folder(url: PathLike, storage_options: StorageOptions) -> RemoteFolder:
    root, prefix = split_url(str(url))
    return RemoteFolder(Bucket(root, storage_options), prefix)


def locate(path: PathLike, writable: bool, storage_options: StorageOptions = None) -> Folder:
    if is_url(path) and not writable:
        return remote_folder(path, storage_options)
    return LocalFolder(local_location(path), writable)
