"""Every use of Pillow's private or undocumented API. pyproject.toml bounds Pillow's version.

Pillow's JPEG and WebP parsers reject more than 179 megapixels, and Pillow has no per-call limit.
Changing `Image.MAX_IMAGE_PIXELS` would remove that protection from the rest of the user's process,
so the check is wrapped and skipped in the calling thread only. `reader.py` has its own limits.
"""

import contextlib
import importlib
import io
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

from PIL import Image, ImageFile

if TYPE_CHECKING:
    from PIL.JpegImagePlugin import JpegImageFile

# Pillow raises the same classes for invalid files and for valid variants that it cannot decode.
_UNSUPPORTED_FEATURE = re.compile(r"(?:cannot handle|Unsupported BMP) (.+)")
_PLUGIN_MODULES = {"DIB": "Bmp", "JPEG2000": "Jpeg2K"}

_is_limit_disabled = ContextVar("is_pixel_limit_disabled", default=False)
_check_pixel_limit = Image._decompression_bomb_check


def _check_pixel_limit_unless_disabled(*args: Any, **kwargs: Any) -> None:
    if not _is_limit_disabled.get():
        _check_pixel_limit(*args, **kwargs)


Image._decompression_bomb_check = _check_pixel_limit_unless_disabled


@contextlib.contextmanager
def disable_pixel_limit() -> Iterator[None]:
    """Skip Pillow's decompression bomb check in the current thread."""
    with _is_limit_disabled.set(True):
        yield


def open_with_plugin[T: ImageFile.ImageFile](plugin: type[T], file: IO[bytes]) -> T:
    """Parse the header of `file` with the class `plugin`, without a limit on its pixel count."""
    try:
        with disable_pixel_limit():
            return plugin(file)
    except (SyntaxError, OSError) as error:
        if match := _UNSUPPORTED_FEATURE.match(str(error)):
            raise NotImplementedError(f"{plugin.format} {match[1]}") from error
        if isinstance(error.__cause__, KeyError):  # The plugin's table of modes has no entry.
            raise NotImplementedError(f"{plugin.format} with mode and depth {error}") from error
        if type(error) not in (SyntaxError, OSError) or getattr(error, "errno", None):
            raise  # The file system failed, not the parser.
        raise ValueError(f"its {plugin.format} structure is invalid ({error})") from error


def open_by_format_id(format_id: str, file: IO[bytes]) -> ImageFile.ImageFile:
    """Parse the header of `file` with the plugin of `format_id`, and with no other plugin."""
    module_name = _PLUGIN_MODULES.get(format_id, format_id.title())
    importlib.import_module(f"PIL.{module_name}ImagePlugin")
    return open_with_plugin(cast(type[ImageFile.ImageFile], Image.OPEN[format_id][0]), file)


class AnyDepthJpegMixin:
    """Makes `JpegImageFile` parse a header of any sample precision, and record that precision."""

    precision = 8

    @property
    def bits(self) -> int:
        return 8  # Pillow rejects any other value.

    @bits.setter
    def bits(self, value: int) -> None:
        self.precision = value


def get_jpeg_segments(image: JpegImageFile, identifier: bytes) -> list[bytes]:
    """Return the payload of each application segment of `image` that starts with `identifier`."""
    return [body[len(identifier) :] for _, body in image.applist if body.startswith(identifier)]


def select_sgi_low_bytes(image: ImageFile.ImageFile, data: bytes) -> None:
    """Make `image`, the 16-bit SGI file `data`, decode the low bytes instead of the high ones."""
    (tile,) = image.tile
    if tile.codec_name == "SGI16":  # Uncompressed, and always read from the end of the header.
        image.fp = io.BytesIO(data[1:] + b"\0")
    else:
        assert isinstance(tile.args, tuple)
        raw_mode = "L;16" if image.mode == "L" else f"{image.mode};16L"
        image.tile = [tile._replace(args=(raw_mode, *tile.args[1:]))]


class RawLayout(NamedTuple):
    """The location and encoding of a file's uncompressed pixels."""

    offset: int
    raw_mode: str
    row_stride: int


def get_raw_layout(image: ImageFile.ImageFile) -> RawLayout | None:
    """Return the layout of the pixels of `image`, or None if they are compressed."""
    codec_name, _, offset, arguments = image.tile[0]
    if codec_name != "raw" or not isinstance(arguments, tuple):
        return None
    return RawLayout(offset, *arguments[:2])
