"""Group the pages of a TIFF file into images, each with its overviews, mask and channels."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from kmeans_dask.core.pixels import Array, Shape
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.axes import AxisLayout, infer_axis_layout
from kmeans_dask.io.formats.tiff.file import (
    check_data_offsets,
    check_ifd_chain,
    check_tag_offsets,
    read_page_at,
)
from kmeans_dask.io.raster import make_camera_raw_error
from kmeans_dask.settings import ReadOptions, format_suggestion

# The variants, by tifffile's `is_*` flags, whose metadata describe stacks or pyramids.
_SERIES_FORMATS = ("ome", "imagej", "svs", "ndpi", "scn", "bif", "qpi", "philips", "lsm", "stk")
_AUXILIARY_SERIES_NAMES = ("label", "macro", "thumbnail", "overview", "map", "probability")
_RAW_PHOTOMETRICS = (tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW)
_RAW_COMPRESSIONS = (32767, 32769, 32770, 34713, 65535)  # Sony, Epson, Samsung, Nikon, Pentax.
_MAX_EXTERNAL_PLANE_COUNT = 10**6  # OME-XML may describe planes that other files store.
_TRUNCATED_STACK_MESSAGE = "the file is truncated before the end of its last plane"


class PlaneLocation(NamedTuple):
    """The file and IFD that store one plane."""

    location: str
    ifd_offset: int
    data_shift: int = 0
    """Bytes to add to the IFD's data offsets: a large ImageJ stack has one IFD for all planes."""


@dataclass(kw_only=True)
class TiffImage:
    """One image of an open file, at the requested pyramid level."""

    base_page: Any
    """The first page of level 0, which carries the metadata."""
    page: Any
    """The first page of the requested level."""
    planes: list[PlaneLocation]
    """In row-major order over the leading axes and then the channels."""
    leading_axes: dict[str, int] = field(default_factory=dict)
    """The length of each axis before y and x, by name."""
    mask: PlaneLocation | None = None
    series_index: int = 0
    """The image's index among those that the file's OME-XML describes."""
    has_omitted_segments: bool = False

    @property
    def channel_count(self) -> int:
        return len(self.planes) // math.prod(self.leading_axes.values())

    @property
    def shape(self) -> Shape:
        return _get_page_shape(self.page)

    @property
    def downsampling_factors(self) -> tuple[float, float]:
        """The height and width of one pixel, in pixels of level 0."""
        (base_height, base_width), (height, width) = _get_page_shape(self.base_page), self.shape
        return base_height / height, base_width / width


def find_images(file: tifffile.TiffFile, location: str, options: ReadOptions) -> list[TiffImage]:
    """Return the images in `file` that `options.variable` selects, at `options.level`."""
    check_ifd_chain(file)
    if _is_camera_raw(file):
        raise make_camera_raw_error(location)
    if all_series := _find_declared_series(file, location, options):
        return [
            _make_series_image(all_series[index], index, location, options)
            for index in _select_series_indices(all_series, location, options.variable)
        ]
    return [_make_page_image(pages, location, options.level) for pages in _group_pages(file)]


def _is_camera_raw(file: tifffile.TiffFile) -> bool:
    """Return whether the first page, which is usually a preview, or a SubIFD has sensor data."""
    first_page = file.pages.first
    sub_pages = (read_page_at(file, offset) for offset in first_page.subifds or () if offset)
    return any(
        page.photometric in _RAW_PHOTOMETRICS or page.compression in _RAW_COMPRESSIONS
        for page in (first_page, *sub_pages)
    )


def _get_page_shape(page: Any) -> Shape:
    return page.imagelength, page.imagewidth


def _select_level(levels: list[Any], level: int, location: str) -> Any:
    if level >= len(levels):
        raise InputError(
            f"{location} has no pyramid level {level}; its coarsest is {len(levels) - 1}. "
            "Reduce `level`."
        )
    return levels[level]


def _group_pages(file: tifffile.TiffFile) -> list[list[Any]]:
    """Return a list for each full-resolution page: that page, then its overviews and masks."""
    pages = list(_iter_pages(file))
    image_pages = [page for page in pages if not page.is_mask] or pages
    base_offsets = {page.offset for page in image_pages if not page.is_reduced}
    if not base_offsets:  # Some writers flag every level of a pyramid as reduced.
        base_offsets = {max(image_pages, key=_get_page_shape).offset}
    groups: list[list[Any]] = []
    for page in pages:
        if page.offset in base_offsets:
            groups.append([page])
        elif groups:
            groups[-1].append(page)
    return groups


def _iter_pages(file: tifffile.TiffFile) -> Iterator[Any]:
    """Yield each non-empty page, followed by its SubIFDs, and check it for truncation."""
    file.pages.useframes = False
    for entry in file.pages:
        parent = entry.aspage()
        sub_pages = (read_page_at(file, offset) for offset in parent.subifds or () if offset)
        for page in (parent, *sub_pages):
            check_tag_offsets(page)
            if page.imagewidth and page.imagelength:
                check_data_offsets(page)
                yield page


def _make_page_image(pages: list[Any], location: str, level: int) -> TiffImage:
    """Return the image of one group from `_group_pages`."""
    base_page, *other_pages = pages
    overviews = [page for page in other_pages if not page.is_mask]
    overviews.sort(key=_get_page_shape, reverse=True)
    masks = {
        _get_page_shape(page): PlaneLocation(location, page.offset)
        for page in other_pages
        if page.is_mask
    }
    page = _select_level([base_page, *overviews], level, location)
    mask = masks.get(_get_page_shape(page))
    if masks and mask is None:
        raise InputError(f"{location} has a mask, but not at level {level}. Change `level`.")
    planes = [PlaneLocation(location, page.offset)]
    return TiffImage(
        base_page=base_page,
        page=page,
        planes=planes,
        mask=mask,
        has_omitted_segments=0 in page.databytecounts,
    )


def _find_declared_series(
    file: tifffile.TiffFile, location: str, options: ReadOptions
) -> list[Any]:
    """Return the stacks and pyramids that the file's metadata declare; none for plain pages."""
    first_page = file.pages.first
    has_declared_shape = first_page.shaped_description is not None and (
        '"axes"' in first_page.shaped_description or options.channel_axis is not None
    )
    if first_page.is_geotiff and not file.is_ome:
        return []  # GDAL copies ImageDescription even if it no longer matches the pages.
    if not (has_declared_shape or any(getattr(file, f"is_{name}") for name in _SERIES_FORMATS)):
        return []
    if file.is_ome:
        _check_ome_plane_count(file)
    all_series = [series for series in file.series if series.kind not in {"generic", "uniform"}]
    if not all_series and (file.imagej_metadata or {}).get("images", 0) > len(file.pages):
        raise EOFError(_TRUNCATED_STACK_MESSAGE)
    has_all_pages = all(page is not None for series in all_series for page in series.pages)
    is_complete = bool(all_series) and has_all_pages
    if file.is_ome and (storage.is_url(location) or not is_complete):
        _check_single_file_ome(file, location)
    if file.is_ome and not is_complete and options.channel_axis != "none":
        _check_pages_are_not_channels(file, location)
    return all_series if is_complete else []


def _check_ome_plane_count(file: tifffile.TiffFile) -> None:
    """Raise `EOFError` for an impossible plane count, for which tifffile would allocate a list."""
    file_size = file.filehandle.size
    for attributes in re.findall(r"<(?:\w+:)?Pixels\s[^>]*", file.ome_metadata or ""):
        plane_count = math.prod(map(int, re.findall(r"Size[CTZ]=.(\d+)", attributes)))
        if plane_count > max(file_size, _MAX_EXTERNAL_PLANE_COUNT):
            raise EOFError(f"{file_size:,} bytes cannot hold its {plane_count:,} OME-XML planes")


def _check_single_file_ome(file: tifffile.TiffFile, location: str) -> None:
    """Raise for one file of a set, whose pages would be mistaken for the complete image."""
    root = ElementTree.fromstring(file.ome_metadata or "<OME/>")
    file_names = {uuid.get("FileName") for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
    if len(file_names) > 1:
        problem = "cannot be read from a URL" if storage.is_url(location) else "is incomplete"
        raise InputError(
            f"{location} belongs to an OME-TIFF set of {len(file_names)} files, which {problem}. "
            "Put all of them in one local directory, under their original names."
        )


def _check_pages_are_not_channels(file: tifffile.TiffFile, location: str) -> None:
    """Raise if OME-XML that does not match the pages declares channels across several of them.

    A single page is accepted: it is a plane that was saved with its source's OME-XML.
    """
    root = ElementTree.fromstring(file.ome_metadata or "<OME/>")
    channel_counts = (int(pixels.get("SizeC", 1)) for pixels in root.iterfind(".//{*}Pixels"))
    channel_count = max(channel_counts, default=1)
    if channel_count > file.pages.first.samplesperpixel and len(_group_pages(file)) > 1:
        raise InputError(
            f"{location} declares {channel_count} channels, but its OME-XML does not match its "
            "pages. Export it again, or pass `channel_axis='none'` to read each page as an image."
        )


def _select_series_indices(all_series: list[Any], location: str, variable: str | None) -> list[int]:
    """Return the index of the series named `variable`, or else of all but the auxiliary ones."""
    names = [series.name for series in all_series]
    if variable in names:
        return [names.index(variable)]
    if variable is not None and len(names) > 1:
        raise InputError(
            f"{location} has no image named {variable!r}.{format_suggestion(variable, names)} "
            f"Set `variable` to one of {', '.join(map(repr, names))}."
        )
    return [
        index
        for index, name in enumerate(names)
        if name.lower().removesuffix(" image") not in _AUXILIARY_SERIES_NAMES
    ] or list(range(len(names)))


def _make_series_image(
    series: Any, series_index: int, location: str, options: ReadOptions
) -> TiffImage:
    level = _select_level(series.levels, options.level, location)
    check_tag_offsets(series.keyframe)
    planes = _locate_planes(level, location)
    page_axes = _get_page_axes(level, len(planes), location)
    layout = _infer_series_layout(page_axes, level.keyframe, location, options.channel_axis)
    leading_order = layout.order[:-2]
    channel_axes = (axis for axis in range(len(page_axes)) if axis not in leading_order)
    plane_indices: Array = np.arange(len(planes)).reshape([length for _, length in page_axes])
    plane_indices = plane_indices.transpose(*leading_order, *channel_axes)
    return TiffImage(
        base_page=series.keyframe,
        page=level.keyframe,
        planes=[planes[index] for index in plane_indices.flat],
        leading_axes=dict(zip(layout.names[:-2], plane_indices.shape, strict=False)),
        series_index=series_index,
        has_omitted_segments=level.keyframe.is_tiled
        and any(0 in page.databytecounts for page in level.pages),
    )


def _locate_planes(series: Any, location: str) -> list[PlaneLocation]:
    """Return the planes of `series` in stored order."""
    keyframe = series.keyframe
    plane_count = series.size // keyframe.size
    if len(series.pages) < plane_count or (series.kind == "imagej" and series.dataoffset):
        # The planes are contiguous, and the first IFD describes them all.
        if keyframe.dataoffsets[0] + series.nbytes > keyframe.parent.filehandle.size:
            raise EOFError(_TRUNCATED_STACK_MESSAGE)
        return [
            PlaneLocation(location, keyframe.offset, index * keyframe.nbytes)
            for index in range(plane_count)
        ]
    planes = []
    for page in series.pages:
        check_data_offsets(page)
        path = location if storage.is_url(location) else page.parent.filehandle.path
        planes.append(PlaneLocation(path, page.offset))
    return planes


def _get_page_axes(series: Any, plane_count: int, location: str) -> list[tuple[str, int]]:
    """Return the name and length of each axis that varies between pages."""
    page_axes: list[tuple[str, int]] = []
    page_count = 1
    for name, length in zip(series.axes.lower(), series.shape, strict=True):
        if length > 1 and page_count < plane_count:
            page_axes.append((name, length))
            page_count *= length
    if page_count != plane_count or {"y", "x"} & dict(page_axes).keys():
        raise InputError(
            f"{location} has axes {series.axes}, so its pages are not images. "
            "Save it with Y and X as the last axes."
        )
    return page_axes


def _infer_series_layout(
    page_axes: list[tuple[str, int]], page: Any, location: str, channel_axis: int | str | None
) -> AxisLayout:
    # In tifffile, Q is an axis of unknown meaning and I is a plain sequence of images.
    names = [{"q": None, "i": "page"}.get(name, name) for name, _ in page_axes]
    shape = (*(length for _, length in page_axes), *_get_page_shape(page))
    if "c" not in names and (channel_axis is None or not page_axes):
        channel_axis = "none"
    layout = infer_axis_layout(location, shape, channel_axis, [*names, "y", "x"])
    if layout.order[-2:] != (len(page_axes), len(page_axes) + 1):
        raise InputError(
            f"Axis {channel_axis!r} of {location} cannot be the band axis, because Y and X must be "
            "the axes within a page. Set `channel_axis` to an axis that varies between pages."
        )
    return layout
