"""The writer of OME-Zarr 0.5 outputs: a label image for `segment`, an image for `quantize`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from kmeans_dask.core.pixels import Shape
from kmeans_dask.errors import OutputError
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.formats.zarr.detection import SIGNATURE_ATTRIBUTE, JsonObject, ZarrFormat
from kmeans_dask.io.formats.zarr.writing.base import StoreWriter
from kmeans_dask.io.formats.zarr.writing.pyramid import Pyramid
from kmeans_dask.io.labeled.description import get_declared_role
from kmeans_dask.io.metadata import Spacing

if TYPE_CHECKING:
    from kmeans_dask.io.formats.zarr.writing.builder import HierarchyBuilder

# In the order that the specification requires.
_AXIS_TYPES = {"t": "time", "c": "channel", "page": "page"} | dict.fromkeys("zyx", "space")
_AXIS_NAMES_BY_ROLE = {"time": "t", "band": "c", "depth": "z"}
_MAX_COARSEST_LENGTH = 256
_CHANNEL_COLORS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")


class MultiscaleWriter(StoreWriter):
    """The base class of the writers of standalone and attached OME-Zarr images."""

    def get_region_shape(self, page_index: int) -> Shape:
        """Round y and x up to a multiple of 4, so that regions write two more levels directly."""
        *leading, height, width = super().get_region_shape(page_index)
        return (*leading, height + -height % 4, width + -width % 4)

    def add_multiscale(self, builder: HierarchyBuilder, ome_attributes: JsonObject) -> None:
        """Add the levels, the palette and `ome_attributes` to `builder`."""
        if self.zarr_format == 3:
            ome_attributes = {"ome": {"version": "0.5", **ome_attributes}}
        builder.update_attributes({**ome_attributes, SIGNATURE_ATTRIBUTE: self.signature})
        self.add_palette_array(builder, "band", {})
        for level in self.get_pyramid(0).levels:
            builder.add_array(level)

    def make_label_legend(self) -> JsonObject:
        """Return the `colors` of `image-label`, and its `properties` if the classes have names."""
        colors = enumerate(self.label_encoding.colors.tolist(), start=1)
        names = enumerate(self.label_encoding.names, start=1)
        properties = [{"label-value": class_id, "name": name} for class_id, name in names]
        return {
            "colors": [{"label-value": class_id, "rgba": rgba} for class_id, rgba in colors],
            **({"properties": properties} if properties else {}),
        }


@dataclass(frozen=True, kw_only=True)
class OmeZarrWriter(MultiscaleWriter):
    def __post_init__(self) -> None:
        if not self.is_stacked:
            problem = "pages of different sizes or scales"
        elif len(self._ome_axes) >= self._required_axis_count:
            return
        elif len(self.pages) > 1 and "page" not in self._ome_axes:
            problem = "both pages and channels"
        else:
            problem = "more axes than t, c, z, y and x"
        raise OutputError(
            f"{self.pages[0].name} has {problem}, which OME-Zarr cannot store. "
            "Write a plain .zarr instead."
        )

    @property
    def zarr_format(self) -> ZarrFormat:
        return 3

    def get_pyramid(self, page_index: int) -> Pyramid:
        return self._pyramid

    def build_hierarchy(self, builder: HierarchyBuilder) -> None:
        spacings = [self._get_spacing(axis) for axis in self._ome_axes.values()]
        axes = [
            {"name": name, "type": _AXIS_TYPES[name]}
            | ({"unit": spacing.unit} if spacing.unit else {})
            for name, spacing in zip(self._ome_axes, spacings, strict=True)
        ]
        datasets = [_make_dataset(level, spacings) for level in range(len(self._pyramid.levels))]
        name = "labels" if self.is_segmentation else "image"
        attributes: JsonObject = {
            "multiscales": [{"name": name, "type": "nearest", "axes": axes, "datasets": datasets}]
        }
        if self.is_segmentation:
            attributes["image-label"] = {"version": "0.5", **self.make_label_legend()}
        else:
            channels = [self._make_channel(band) for band in range(self.band_count)]
            attributes["omero"] = {"channels": channels}
        self.add_multiscale(builder, attributes)

    @property
    def _axis_lengths(self) -> Shape:
        return (len(self.pages), *self.pages[0].shape, self.band_count)

    @property
    def _axis_names(self) -> tuple[str, ...]:
        return ("page", *self.pages[0].axes, "band")

    @property
    def _required_axis_count(self) -> int:
        """The number of axes that cannot be omitted: y, x and all those longer than 1."""
        *leading, _, _, band_count = self._axis_lengths
        return 2 + sum(length > 1 for length in (*leading, band_count))

    @cached_property
    def _ome_axes(self) -> dict[str, int]:
        """The index in (page, *leading, y, x, bands) of each OME axis, in OME's order."""
        lengths = self._axis_lengths
        band_axis = len(lengths) - 1
        assigned = {"y": band_axis - 2, "x": band_axis - 1}
        if self.band_count > 1:
            assigned["c"] = band_axis
        preferred = {axis: self._get_preferred_name(axis) for axis in range(1, band_axis - 2)}
        for axis in sorted(preferred, key=lambda axis: (lengths[axis] == 1, not preferred[axis])):
            if available := [name for name in preferred[axis] + "zt" if name not in assigned]:
                assigned[available[0]] = axis
        # Pages are neither depth nor time, and a custom axis is only valid instead of channels.
        if len(self.pages) > 1 and "c" not in assigned:
            assigned["page"] = 0
        return {name: assigned[name] for name in _AXIS_TYPES if name in assigned}

    def _get_preferred_name(self, axis: int) -> str:
        """Return the OME axis name that matches the role of `axis`, or an empty string."""
        name = self._axis_names[axis]
        coordinate = self.pages[0].metadata.coordinates.get(name)
        role = get_declared_role(coordinate) or get_axis_role(name)
        return _AXIS_NAMES_BY_ROLE.get(role or "", "")

    @cached_property
    def _pyramid(self) -> Pyramid:
        axis_order = tuple(self._ome_axes.values())
        shapes = [tuple(self._axis_lengths[axis] for axis in axis_order)]
        while max(shapes[-1][-2:]) > _MAX_COARSEST_LENGTH:
            *leading, height, width = shapes[-1]
            shapes.append((*leading, math.ceil(height / 2), math.ceil(width / 2)))
        names = list(self._ome_axes)
        levels = [self.make_level(str(index), shape, names) for index, shape in enumerate(shapes)]
        return Pyramid.from_levels(levels, axis_order, self.get_region_shape(0))

    def _get_spacing(self, axis: int) -> Spacing:
        metadata, x_axis = self.pages[0].metadata, len(self._axis_names) - 2
        if spacing := metadata.spacing.get(self._axis_names[axis]):
            return spacing
        geo = metadata.geo
        if geo and geo.transform and geo.meters_per_unit and axis in (x_axis - 1, x_axis):
            a, b, _, d, e, _ = geo.transform
            step = math.hypot(a, d) if axis == x_axis else math.hypot(b, e)
            return Spacing(step * geo.meters_per_unit, "meter")
        return Spacing(1.0)

    def _make_channel(self, band: int) -> JsonObject:
        """Return the `omero` rendering settings of `band`."""
        format, palette = self.label_encoding.format, self.label_encoding.values
        names, dtype = self.pages[0].metadata.band_names, np.dtype(format.dtype)
        is_alpha = format.alpha and band == self.band_count - 1
        values = palette[:, min(band, palette.shape[1] - 1)]
        start, end = float(values.min()), float(values.max())
        minimum, maximum = (
            (start, end) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        if is_alpha or (format.color and dtype == np.uint8):
            start, end = minimum, maximum
        is_grayscale = is_alpha or self.band_count - format.alpha == 1
        return {
            **({"label": names[band]} if len(names) == self.band_count else {}),
            "color": "FFFFFF" if is_grayscale else _CHANNEL_COLORS[band % len(_CHANNEL_COLORS)],
            "active": not is_alpha,
            "window": {"min": minimum, "max": maximum, "start": start, "end": end},
        }


def _make_dataset(level: int, spacings: Sequence[Spacing]) -> JsonObject:
    """Return the entry of `datasets` for `level`, in which y and x are halved `level` times."""
    steps = [float(spacing.step) for spacing in spacings]
    steps[-2:] = [step * 2**level for step in steps[-2:]]
    transformations: list[JsonObject] = [{"type": "scale", "scale": steps}]
    if any(origins := [float(spacing.origin) for spacing in spacings]):
        transformations.append({"type": "translation", "translation": origins})
    return {"path": str(level), "coordinateTransformations": transformations}
