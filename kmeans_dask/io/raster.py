"""`Raster`, the interface that every reader returns, and the translation of read errors."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from kmeans_dask.core.pixels import MaskedChunk, PixelFormat, Shape, Window
from kmeans_dask.errors import InputError, KMeansDaskError, is_out_of_memory
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.redaction import redact

_MAX_MESSAGE_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class Raster(ABC):
    """A picklable description of one image, or one page of a file, with its orientation applied.

    It has no open file: each worker opens the file and reads windows from it.
    """

    name: str
    """The path or URL."""
    shape: Shape
    """Any leading axes (time, depth, frame), then height and width. Bands are not an axis."""
    axes: tuple[str, ...] = ("y", "x")
    format: PixelFormat
    chunks: Shape
    """The shape of the unit of decoding. Windows aligned to it are the cheapest to read."""
    random_access: bool = True
    """If false, each `read` decodes from the start, so one task should read all the windows."""
    maskable: bool = False
    """Whether `read` can mark pixels as no data."""
    metadata: Metadata = field(default_factory=Metadata)

    @abstractmethod
    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        """Open the image once and yield the pixels of each window, or raise `InputError`.

        Without `random_access`, `windows` are in row-major order. Adjacent windows may overlap.
        """

    def get_base_fields(self, **changes: Any) -> dict[str, Any]:
        """Return the fields of `Raster`, updated with `changes`, to construct a wrapping raster."""
        return {name: getattr(self, name) for name in _BASE_FIELD_NAMES} | changes


_BASE_FIELD_NAMES = tuple(item.name for item in fields(Raster))


@contextlib.contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert the exceptions of codecs and file systems to an `InputError` about `name`."""
    try:
        yield
    except MemoryError, KMeansDaskError:
        raise
    except Exception as error:
        if is_out_of_memory(error):  # The file is not at fault.
            raise MemoryError(str(error)) from error
        raise InputError(f"{name} {_describe_read_error(error)}") from error


def make_camera_raw_error(name: str) -> InputError:
    """Make the error for a file of sensor data, which has no colours until it is developed."""
    return InputError(
        f"{name} is a camera raw file, which is not supported. "
        "Develop it to TIFF or JPEG with a raw converter."
    )


def _describe_read_error(error: Exception) -> str:
    match error:
        case FileNotFoundError() | NotADirectoryError():
            return "doesn't exist. Check the path."
        case IsADirectoryError():
            return "is a directory, but not a Zarr store. Pass the path of an image in it."
        case PermissionError():
            return "can't be read: permission denied. Check its permissions."
        case NotImplementedError():
            return f"uses an unsupported feature ({error}). Convert it to PNG or baseline TIFF."
    # Redact before truncating: a partial URL may no longer match the credential patterns.
    message = redact(" ".join(str(error).split())).rstrip(".")[:_MAX_MESSAGE_LENGTH]
    return (
        f"can't be read: {message or type(error).__name__}. "
        "Check that the file is complete and opens in another program."
    )
