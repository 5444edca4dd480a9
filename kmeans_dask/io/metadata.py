"""The format-independent metadata that is copied from an input to its output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kmeans_dask.core.pixels import Array

type Transform = tuple[float, float, float, float, float, float]


@dataclass(frozen=True, kw_only=True)
class Georeference:
    """The coordinate reference system (CRS) of an image, and its pixel-to-CRS transform."""

    transform: Transform | None = None
    """(a, b, c, d, e, f): a pixel's corner is at x = a col + b row + c, y = d col + e row + f."""
    epsg: int | None = None
    wkt: str | None = None
    tiff_tags: tuple[tuple[int, int, int, Any], ...] = ()
    """The input's GeoTIFF tags as (code, type, count, value), valid for this grid and copied."""
    meters_per_unit: float | None = None
    """The length unit of a projected CRS, from which a pixel's area is computed."""


@dataclass(frozen=True)
class Coordinate:
    """The labels along one axis, with their attributes, as xarray stores them."""

    values: Array
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Spacing:
    """The physical distance between pixels along one axis, as microscopes record it."""

    step: float
    unit: str | None = None
    """An OME-Zarr unit name, such as 'micrometer'."""
    origin: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """Everything about an image other than its pixel values and their format."""

    container: Literal["image", "tif", "zarr", "ome.zarr", "array"] = "array"
    """The input's container type, which determines the default output format."""

    dpi: tuple[float, float] | None = None
    """Horizontal and vertical resolution."""
    text: Mapping[str, str] = field(default_factory=dict)
    """Keyed by PNG's keywords, such as Copyright, Description, Author and Title."""
    exif: bytes = b""
    """The Exif block. Like `xmp` and `iptc`, it has only the fields that an output keeps."""
    xmp: bytes = b""
    iptc: bytes = b""
    png_text_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """The type and body of a PNG's text chunks, which a PNG output copies instead of `text`."""
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """Colour chunks (gAMA, cHRM, sRGB, cICP) that define how the values are displayed."""
    durations: tuple[float, ...] = ()
    """The duration of each frame of an animation, in milliseconds."""
    loop_count: int = 0
    """The number of times that an animation plays; 0 means indefinitely."""

    geo: Georeference | None = None
    nodata: float | None = None
    """The input's no-data value, if all bands have the same one."""
    band_names: tuple[str, ...] = ()
    starts_with_rgb: bool = False
    """Whether viewers display the first three bands as RGB, regardless of further bands."""
    is_composite: bool = False
    """Whether the bands are selected or stacked measurements, even if they resemble RGB."""
    stack_names: tuple[str, ...] = ()
    """For a stack, the names of all its bands before band selection."""
    is_named_after_files: bool = False
    """Whether the band names of a stack are file names, which differ from scene to scene."""
    unselected_names: tuple[str, ...] = ()
    """If bands were selected, the names of all bands before the selection."""
    bad_bands: tuple[int, ...] = ()
    """The 1-based numbers of the bands that the header marks as bad, until bands are selected."""
    excluded_bands: tuple[int, ...] = ()
    """The former `bad_bands`, if they were left out."""
    band_nodata: tuple[tuple[float, ...], ...] = ()
    """The no-data values of each band, if they differ or the read options are applied."""
    scales: tuple[float, ...] = ()
    """For each band: physical value = stored value x scale + offset."""
    offsets: tuple[float, ...] = ()

    spacing: Mapping[str, Spacing] = field(default_factory=dict)
    """Keyed by axis name."""
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    """Keyed by axis name."""

    def get_nodata_values(self, band_index: int) -> tuple[float, ...]:
        """Return the no-data values of the band at the 0-based `band_index`."""
        if self.band_nodata:
            return self.band_nodata[band_index]
        return () if self.nodata is None else (self.nodata,)

    @property
    def has_nodata(self) -> bool:
        """Whether any band has a no-data value."""
        return self.nodata is not None or any(self.band_nodata)

    @property
    def is_scaled(self) -> bool:
        """Whether any band has a scale other than 1 or an offset other than 0."""
        return any(self.offsets) or any(scale != 1 for scale in self.scales)

    @property
    def is_quantitative(self) -> bool:
        """Whether the values are measurements instead of fractions of the white level."""
        return bool(self.geo or self.spacing or self.is_scaled or self.is_composite)
