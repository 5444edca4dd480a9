"""The fsspec file system of a URL."""

import os
import posixpath
import re
from typing import Any

from kmeans_dask.errors import KMeansDaskError
from kmeans_dask.io.storage.paths import to_local_path
from kmeans_dask.redaction import has_user_info

# fsspec would take any '::' as a chain of file systems, also in a file name.
_CHAINED_URL = re.compile(r"\w+::|.*::\w+://", re.DOTALL)
_INSTALL_ADVICE = {
    "s3": "Install kmeans-dask[s3]",
    "s3a": "Install kmeans-dask[s3]",
    "sftp": "Install kmeans-dask[sftp]",
    "ssh": "Install kmeans-dask[sftp]",
}
_FALSE_VALUES = ("", "NO", "FALSE", "OFF", "0")  # As in GDAL, any other value is true.


def get_filesystem(location: str) -> tuple[Any, str]:
    """Return the fsspec file system of `location`, and the path within it."""
    import fsspec

    location = to_local_path(location)
    scheme = location.partition("://")[0] if "://" in location else "file"
    # The driver lists files that workers write, so a cached listing would be stale.
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        options |= _get_s3_options(location)
    try:
        if scheme not in ("http", "https") and _CHAINED_URL.match(location):
            filesystem, path = fsspec.url_to_fs(location, **options)
            return filesystem, path
        filesystem_class = _get_filesystem_class(scheme)
        options |= filesystem_class._get_kwargs_from_urls(location)
    except (ImportError, ValueError) as error:
        advice = _INSTALL_ADVICE.get(scheme) or str(error).rstrip(".")
        raise KMeansDaskError(f"{location} needs a driver for its URL. {advice}.") from None
    return filesystem_class(**options), filesystem_class._strip_protocol(location)


def _get_filesystem_class(scheme: str) -> Any:
    if scheme in ("http", "https"):
        from kmeans_dask.io.storage.http import StrictHttpFileSystem

        return StrictHttpFileSystem
    if scheme in ("sftp", "ssh"):
        from kmeans_dask.io.storage.sftp import AtomicSftpFileSystem

        return AtomicSftpFileSystem
    import fsspec

    return fsspec.get_filesystem_class(scheme)


def _get_s3_options(location: str) -> dict[str, Any]:
    if has_user_info(location):  # s3fs would print the keys as an invalid bucket name.
        raise KMeansDaskError(
            f"{location} has access keys in its URL, which S3 does not support. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    options = {"max_concurrency": 1}  # Otherwise each read first requests the object's size.
    if os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() not in _FALSE_VALUES:
        options["anon"] = True
    return options


def create_parent_directory(filesystem: Any, path: str) -> None:
    """Create the parent of `path` if `filesystem` has real directories, as SFTP does."""
    if not filesystem.async_impl:  # On an object store, `makedirs` would create a bucket.
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
