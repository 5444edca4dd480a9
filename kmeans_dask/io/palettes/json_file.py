"""The JSON palette format: its schema, serialization and validation."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from kmeans_dask.core.color.space import FeatureSpace, SpaceName
from kmeans_dask.core.convergence import StopReason
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.preprocessing.stage import NO_PREPROCESSING, Preprocessing
from kmeans_dask.errors import InputError
from kmeans_dask.settings import MAX_CLUSTERS, Positive

FORMAT_VERSION = 2

# A reader ignores unknown keys, so a file must declare the first version that can apply it. Add a
# row for each field that changes how pixels are read or compared.
_VERSIONED_FEATURES: tuple[tuple[int, Callable[[BasePalette], object]], ...] = (
    (2, lambda palette: palette.format.band_names),
    (2, lambda palette: palette.excluded_bands),
    (2, lambda palette: palette.preprocessing),
    (2, lambda palette: any(isinstance(band, str) for band in palette.bands)),
)
# Omitted if they are empty, because ledgers store the digest of a version 1 palette's JSON.
_OPTIONAL_KEYS = ("channel_axis", "stack_pattern", "excluded_bands", "band_names", "preprocessing")

# Squaring the largest floats overflows, and JSON has no literal for the result.
_JsonFloat = float | Literal["inf", "nan"]


class _VersionedDocument(msgspec.Struct):
    version: Positive = 1


class StoredPalette(_VersionedDocument, kw_only=True):
    """The keys that are loaded. The derived keys, such as "mse", are for other programs."""

    centers: list[list[float]]
    format: PixelFormat | None = None
    space: SpaceName = "rgb"
    metric: Literal["l2", "l1"] = "l2"
    band_weights: tuple[Annotated[float, Meta(gt=0)], ...] | None = None
    preprocessing: Preprocessing = NO_PREPROCESSING
    bands: tuple[Positive | str, ...] = ()
    excluded_bands: tuple[Positive, ...] = ()
    stack: bool = False
    stack_names: tuple[str, ...] = ()
    stack_pattern: str | None = None
    channel_axis: int | str | None = None
    counts: list[Annotated[int, Meta(ge=0, le=2**63 - 1)]] | None = None
    sse: _JsonFloat | None = None
    errors: tuple[_JsonFloat, ...] = ()
    stop_reason: StopReason | None = None
    strategy: Literal["histogram", "blockwise"] | None = None
    peak: _JsonFloat | None = None


def get_format_version(palette: BasePalette) -> int:
    """Return the earliest format version whose readers apply `palette` correctly."""
    return max((version for version, is_used in _VERSIONED_FEATURES if is_used(palette)), default=1)


def _omit_empty_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in fields.items()
        if key not in _OPTIONAL_KEYS or value not in (None, ())
    }


def palette_to_json(palette: BasePalette) -> bytes:
    """Serialize `palette` with one key per line, and one centre per line."""
    fields = {
        "version": get_format_version(palette),
        "centers": palette.centers,
        "bounds": palette.bounds,
        "counts": palette.counts,
        "space": palette.space,
        "metric": palette.metric,
        "band_weights": palette.band_weights,
        "preprocessing": palette.preprocessing or None,
        "bands": palette.bands,
        "excluded_bands": palette.excluded_bands,
        "stack": palette.stack,
        "stack_names": palette.stack_names,
        "stack_pattern": palette.stack_pattern,
        "channel_axis": palette.channel_axis,
        "sse": _encode_float(palette.sse),
        "mse": _encode_float(palette.mse),
        "peak": _encode_float(palette.peak),
        "n_iter": palette.n_iter,
        "errors": [_encode_float(error) for error in palette.errors],
        "stop_reason": palette.stop_reason,
        "strategy": palette.strategy,
        "format": _omit_empty_keys(dataclasses.asdict(palette.format)),
    }
    lines = (
        f'  "{key}": {_format_value(value)}' for key, value in _omit_empty_keys(fields).items()
    )
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def palette_from_json(data: bytes, name: str) -> BasePalette:
    """Parse and validate the JSON `data`. `name` identifies the palette in messages."""
    with wrap_palette_errors(name):
        # Python's json module writes these invalid literals.
        if match := re.search(rb"[\[,:]\s*-?(NaN|Infinity)\b", data):
            raise ValueError(f"it contains {match[1].decode()} instead of a number")
        version = msgspec.json.decode(data, type=_VersionedDocument).version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{name} is a palette of version {version}, but this release reads only up to "
                f"version {FORMAT_VERSION}. Upgrade kmeans-dask."
            )
        return build_palette(msgspec.json.decode(data, type=StoredPalette))


@contextlib.contextmanager
def wrap_palette_errors(name: str) -> Iterator[None]:
    """Convert parsing and validation errors to an `InputError` that starts with `name`."""
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        message = str(error).replace("`", "").replace(" - at $.", " in ").rstrip(".")
        raise InputError(
            f"{name} is not a usable palette: {message}. Correct it, or choose another palette."
        ) from None


def check_color_count(count: int, noun: str) -> None:
    """Raise `ValueError` unless `count` is a valid number of clusters."""
    if not 1 <= count <= MAX_CLUSTERS:
        raise ValueError(f"it has {count:,} {noun}, but a palette needs 1 to {MAX_CLUSTERS:,}")


def build_palette(stored: StoredPalette) -> BasePalette:
    """Build the palette that `stored` describes, or raise `ValueError` if it is inconsistent."""
    check_color_count(len(stored.centers), "centres")
    pixel_format = stored.format or _infer_format(stored.centers)
    _check_format(pixel_format, stored.space)
    for position, center in enumerate(stored.centers, 1):
        if len(center) != pixel_format.bands:
            raise ValueError(
                f"centre {position} has {len(center)} values, but its format is {pixel_format}"
            )
    if stored.band_weights is not None and len(stored.band_weights) != pixel_format.bands:
        raise ValueError(
            f"it has {len(stored.band_weights)} band_weights, but its format is {pixel_format}"
        )
    _check_preprocessing(stored, pixel_format)
    centers = np.array(stored.centers, np.float64)
    dtype = stored.preprocessing.get_clustered_format(pixel_format).dtype
    if len(invalid_values := centers[~_is_in_range(centers, np.dtype(dtype))]):
        raise ValueError(f"a centre contains {invalid_values[0]:g}, which {dtype} cannot represent")
    # If a user added or deleted a centre, the counts no longer correspond to the centres.
    has_counts = stored.counts is not None and len(stored.counts) == len(centers)
    fields: dict[str, Any] = {
        **msgspec.structs.asdict(stored),
        "centers": centers,
        "format": pixel_format,
        "counts": np.array(stored.counts, np.int64) if has_counts else None,
        "sse": stored.sse and float(stored.sse),
        "errors": tuple(map(float, stored.errors)),
        "peak": stored.peak and float(stored.peak),
    }
    del fields["version"]
    return BasePalette(**fields)


def _infer_format(centers: list[list[float]]) -> PixelFormat:
    """Infer the format of a hand-written file, whose `centers` must be 8-bit grey or RGB."""
    band_count = len(centers[0])
    is_integral = all(value.is_integer() for center in centers for value in center)
    if band_count not in (1, 3) or not is_integral:
        raise ValueError(
            f'it needs a "format", such as {{"dtype": "float32", "bands": {band_count or 1}}}'
        )
    return PixelFormat("uint8", band_count, "grey" if band_count == 1 else "rgb")


def _check_format(pixel_format: PixelFormat, space: SpaceName) -> None:
    dtype, color = pixel_format.dtype, pixel_format.color
    if not re.fullmatch(r"u?int(8|16|32|64)|float(16|32|64)", dtype):
        raise ValueError(f"its dtype is {dtype[:20]!r}, not a numeric type such as 'uint8'")
    band_count = pixel_format.bands - pixel_format.alpha
    if band_count < 1 or band_count != {"grey": 1, "rgb": 3, None: band_count}[color]:
        raise ValueError(f"its format has {band_count} colour bands for {color or 'any pixel'}")
    if (scale_count := len(pixel_format.scaling)) not in (0, band_count):
        raise ValueError(f"its format has {scale_count} scales for {band_count} bands")
    if (name_count := len(pixel_format.band_names)) not in (0, band_count):
        raise ValueError(f"its format has {name_count} band_names for {band_count} bands")
    try:
        FeatureSpace(pixel_format, space)
    except InputError:
        raise ValueError(f"the {space} space does not support {pixel_format}") from None


def _check_preprocessing(stored: StoredPalette, pixel_format: PixelFormat) -> None:
    preprocessing = stored.preprocessing
    if (preprocessing.background is None) != (preprocessing.background_threshold is None):
        raise ValueError("its preprocessing needs both background and background_threshold")
    is_converted = preprocessing.get_clustered_format(pixel_format) != pixel_format
    if is_converted and (stored.space != "rgb" or pixel_format.alpha):
        raise ValueError("its preprocessing supports neither alpha nor a perceptual space")


def _is_in_range(centers: Array, dtype: np.dtype[Any]) -> Array:
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return (centers >= float(limits.min) - 0.5) & (centers <= float(limits.max) + 0.5)


def _encode_float(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return "[\n    " + ",\n    ".join(map(_format_value, value)) + "\n  ]"
    encoded = msgspec.json.encode(value, enc_hook=lambda numpy_value: numpy_value.tolist())
    return msgspec.json.format(encoded, indent=0).decode()
