"""The writer of `.zarr` outputs, which xarray opens as a dataset."""

import base64
import dataclasses
import struct
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from kmeans_dask.errors import OutputError
from kmeans_dask.io.formats.zarr.detection import SIGNATURE_ATTRIBUTE, JsonObject, ZarrFormat
from kmeans_dask.io.formats.zarr.writing.base import StoreWriter
from kmeans_dask.io.formats.zarr.writing.coordinates import (
    make_axis_coordinates,
    make_crs_attributes,
)
from kmeans_dask.io.formats.zarr.writing.pyramid import Pyramid
from kmeans_dask.io.geo.class_names import format_flag_meanings

if TYPE_CHECKING:
    from kmeans_dask.io.formats.zarr.writing.builder import HierarchyBuilder

_RESERVED_NAMES = frozenset(
    {"labels", "image", "palette", "cluster", "spatial_ref", "band_scale", "band_offset"}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZarrWriter(StoreWriter):
    """Writes `labels` or `image`, and `palette`. Unstacked pages go in `labels_2` and so on."""

    def __post_init__(self) -> None:
        for axis in self.pages[0].axes:  # An axis name is also the path of its coordinate array.
            if axis in _RESERVED_NAMES or "/" in axis or axis.startswith("."):
                raise OutputError(
                    f"{self.pages[0].name} has an axis named {axis!r}, which is not valid in a "
                    ".zarr output. Rename the axis, or write an .ome.zarr."
                )

    @cached_property
    def zarr_format(self) -> ZarrFormat:
        """2 for a georeferenced output, because GDAL 3.10 and older cannot open Zarr 3."""
        return 2 if any(page.metadata.geo for page in self.pages) else 3

    def get_pyramid(self, page_index: int) -> Pyramid:
        return self._pyramids[0 if self.is_stacked else page_index]

    def build_hierarchy(self, builder: HierarchyBuilder) -> None:
        image_paths = [pyramid.levels[0].path for pyramid in self._pyramids]
        builder.update_attributes({SIGNATURE_ATTRIBUTE: {**self.signature, "images": image_paths}})
        self._add_palette(builder)
        for page_index in range(self.pyramid_count):
            self._add_image(builder, page_index)
        builder.consolidate_metadata()

    @cached_property
    def _pyramids(self) -> list[Pyramid]:
        return [self._make_pyramid(page_index) for page_index in range(self.pyramid_count)]

    def _make_pyramid(self, page_index: int) -> Pyramid:
        page, suffix = self.pages[page_index], _get_page_suffix(page_index)
        page_count = len(self.pages) if self.is_stacked else 1
        lengths = (page_count, *page.shape, self.band_count)
        names = ("page", *(axis + suffix for axis in page.axes), self._band_dimension)
        band_axis = len(lengths) - 1
        axis_order = list(range(0 if page_count > 1 else 1, band_axis))
        if self.band_count > 1:  # GIS tools expect y and x last; other images are bands-last.
            axis_order.insert(-2 if page.metadata.geo else len(axis_order), band_axis)
        level = self.make_level(
            ("labels" if self.is_segmentation else "image") + suffix,
            tuple(lengths[axis] for axis in axis_order),
            [names[axis] for axis in axis_order],
        )
        if self.is_segmentation and self.zarr_format == 2:
            # xarray masks a Zarr 2 fill value, which would convert the labels to floats.
            level = dataclasses.replace(level, fill_value=None)
        return Pyramid.from_levels([level], tuple(axis_order), self.get_region_shape(page_index))

    @property
    def _band_dimension(self) -> str:
        return "channel" if "band" in self.pages[0].axes else "band"

    def _add_image(self, builder: HierarchyBuilder, page_index: int) -> None:
        page, suffix = self.pages[page_index], _get_page_suffix(page_index)
        for axis, coordinate in make_axis_coordinates(page).items():
            name = axis + suffix
            builder.add_small_array(name, coordinate.values, [name], dict(coordinate.attributes))
        if self.is_segmentation:
            attributes = self._make_label_attributes()
        else:
            attributes = self._make_value_attributes()
        if page.metadata.geo:
            name = "spatial_ref" + suffix
            grid_mapping, gdal_attributes = make_crs_attributes(page.metadata.geo, page.name)
            builder.add_small_array(name, np.array(0), [], grid_mapping)
            attributes |= {"grid_mapping": name, "coordinates": name, **gdal_attributes}
        builder.add_array(self.get_pyramid(page_index).levels[0], attributes)

    def _make_label_attributes(self) -> JsonObject:
        # With `_FillValue` instead of `nodata`, xarray would load the labels as floats.
        colors = [f"#{bytes(color[:3]).hex()}" for color in self.label_encoding.colors]
        attributes: JsonObject = {"long_name": "class", "nodata": 0, "colors": colors}
        if names := self.label_encoding.names:
            attributes |= {
                "flag_values": list(range(1, len(names) + 1)),
                "flag_meanings": format_flag_meanings(names),
                "class_names": list(names),
            }
        return attributes

    def _make_value_attributes(self) -> JsonObject:
        attributes = self._make_scaling_attributes()
        if self.nodata is not None and self.zarr_format == 3:
            encoded_float = base64.b64encode(struct.pack("<d", self.nodata)).decode()
            attributes["_FillValue"] = encoded_float if self.dtype.kind == "f" else self.nodata
        return attributes

    def _make_scaling_attributes(self) -> JsonObject:
        """Return CF's `scale_factor` and `add_offset`, which must be equal for all bands."""
        metadata = self.pages[0].metadata
        distinct = {"scale_factor": set(metadata.scales), "add_offset": set(metadata.offsets)}
        if any(len(values) > 1 for values in distinct.values()):
            return {}
        scaling = {name: float(values.pop()) for name, values in distinct.items() if values}
        is_identity = (scaling.get("scale_factor", 1), scaling.get("add_offset", 0)) == (1, 0)
        return {} if is_identity else scaling

    def _add_palette(self, builder: HierarchyBuilder) -> None:
        palette, metadata = self.label_encoding.values, self.pages[0].metadata
        palette_band_count, band_dimension = palette.shape[1], self._band_dimension
        if self.band_count not in (1, palette_band_count):
            band_dimension = "palette_band"  # The image has an alpha band that the palette lacks.
        is_scaled = metadata.is_scaled and not self.label_encoding.is_normalized
        scaling = self._make_scaling_attributes() if is_scaled else {}
        self.add_palette_array(builder, band_dimension, scaling)
        if self.is_segmentation:
            class_ids = np.arange(1, self.label_encoding.n_clusters + 1, dtype=self.dtype)
            builder.add_small_array("cluster", class_ids, ["cluster"])
        band_arrays: dict[str, tuple[object, ...]] = {band_dimension: metadata.band_names}
        if is_scaled and not scaling:
            band_arrays |= {"band_scale": metadata.scales, "band_offset": metadata.offsets}
        for name, values in band_arrays.items():
            if len(values) == palette_band_count:
                builder.add_small_array(name, np.array(values), [band_dimension])


def _get_page_suffix(page_index: int) -> str:
    return f"_{page_index + 1}" if page_index else ""
