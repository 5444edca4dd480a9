"""Rasters for NetCDF files, which are read through xarray."""

import contextlib
import importlib.util
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from kmeans_dask.core.pixels import MaskedChunk, Window
from kmeans_dask.io import storage
from kmeans_dask.io.axes import AxisLayout
from kmeans_dask.io.labeled.description import LabeledArray
from kmeans_dask.io.labeled.interpretation import (
    interpret_array,
    make_contiguous,
    select_variable,
)
from kmeans_dask.io.labeled.values import MissingValues
from kmeans_dask.io.labeled.xarray_objects import describe_variable, list_image_names
from kmeans_dask.io.raster import Raster
from kmeans_dask.settings import ReadOptions

# What the NetCDF library stores for unwritten values. By its convention, bytes have none.
_DEFAULT_FILL_VALUES = {
    "int16": -32767, "uint16": 65535, "int32": -(2**31) + 1, "uint32": 2**32 - 1,
    "int64": -(2**63) + 2, "uint64": 2**64 - 2,
    "float32": 9.969209968386869e36, "float64": 9.969209968386869e36,
}  # fmt: skip
# Values stay as stored, so that NetCDF and Zarr are decoded by the same code.
_OPEN_OPTIONS: dict[str, Any] = {
    "mask_and_scale": False,
    "decode_times": False,
    "decode_timedelta": False,
    "create_default_indexes": False,
    "cache": False,
}


@dataclass(frozen=True, kw_only=True)
class NetcdfRaster(Raster):
    engine: str
    variable_path: str
    layout: AxisLayout
    missing_values: MissingValues
    reversed_dimension: str | None
    """The dimension that is read from its last index to its first."""

    def read(self, windows: Iterable[Window]) -> Iterator[MaskedChunk]:
        group, name = posixpath.split(self.variable_path)
        with (
            _open_source(self.name, self.engine) as (source, keywords),
            xr.open_dataset(source, **keywords, group=group or None) as dataset,
        ):
            variable = _reverse_dimension(dataset.variables[name], self.reversed_dimension)
            for window in windows:
                selection = self.layout.get_selection(window, self.format.bands)
                values = self.layout.to_bands_last(variable[selection].values)
                values = make_contiguous(values, self.format.dtype)
                yield MaskedChunk(self.missing_values.replace_with_nodata(values))


def open_netcdf(location: str, options: ReadOptions, *, is_hdf5: bool) -> list[Raster]:
    """Open the variable `options.variable`. Return no raster for HDF5 that is not NetCDF."""
    # h5py reads windows from any file system, but has no build for Python 3.15.
    hdf5_engine = "h5netcdf" if importlib.util.find_spec("h5py") else "netcdf4"
    engine = hdf5_engine if is_hdf5 else "scipy"
    with _open_source(location, engine) as (source, keywords), contextlib.ExitStack() as stack:
        if is_hdf5:
            groups = xr.open_groups(source, **keywords)
        else:
            groups = {"/": xr.open_dataset(source, **keywords)}
        for dataset in groups.values():
            stack.enter_context(dataset)
        images = {
            posixpath.join(path, name).lstrip("/"): dataset[name]
            for path, dataset in groups.items()
            for name in list_image_names(dataset)
        }
        dimensions = {str(name) for image in images.values() for name in image.dims}
        if is_hdf5 and all(name.startswith("phony_dim") for name in dimensions):
            return []
        path = select_variable(
            location, list(images), options.variable and options.variable.strip("/")
        )
        group, name = posixpath.split(path)
        dataset = _inherit_coordinates(groups, f"/{group}")
        reversed_dimension = _find_bottom_up_dimension(dataset, name)
        array = describe_variable(_reverse_dimension(dataset, reversed_dimension), name)
        preferred_chunks = images[path].encoding.get("chunksizes")
        layout, pixel_format, metadata, missing_values = interpret_array(
            location, _add_default_fill_value(array), options.channel_axis
        )
    shape = layout.reorder_shape(array.shape)
    chunks = layout.reorder_shape(
        preferred_chunks or (*[1] * (len(array.shape) - 1), array.shape[-1])
    )
    is_irregular = metadata.geo and not (metadata.geo.transform or metadata.geo.tiff_tags)
    raster = NetcdfRaster(
        name=location,
        shape=shape,
        axes=layout.names,
        format=pixel_format,
        chunks=tuple(map(min, chunks, shape, strict=True)),
        random_access=not _needs_download(location, engine),
        metadata=replace(metadata, container="zarr" if is_irregular or len(shape) > 4 else "tif"),
        engine=engine,
        variable_path=path,
        layout=layout,
        missing_values=missing_values,
        reversed_dimension=reversed_dimension,
    )
    return [raster]


def _needs_download(location: str, engine: str) -> bool:
    return storage.is_url(storage.to_local_path(location)) and engine != "h5netcdf"


@contextlib.contextmanager
def _open_source(location: str, engine: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield a path or an open file that `engine` reads in windows, and xarray's keywords."""
    keywords = _OPEN_OPTIONS | {"engine": engine}
    if engine == "h5netcdf":
        keywords["phony_dims"] = "access"
    if _needs_download(location, engine):
        with tempfile.NamedTemporaryFile(suffix=".nc") as copy:
            with storage.open_binary(location) as file:
                shutil.copyfileobj(file, copy, 1 << 24)
            copy.flush()
            yield copy.name, keywords
    elif storage.is_url(path := storage.to_local_path(location)):
        with storage.open_binary(location) as file:
            yield file, keywords
    else:
        yield os.path.abspath(path), keywords


def _inherit_coordinates(groups: dict[str, xr.Dataset], path: str) -> xr.Dataset:
    """Return the group at `path`, with the coordinates and grid mappings of its ancestors."""
    dataset = groups[path]
    while path != "/":
        path = posixpath.dirname(path)
        inherited = {
            name: variable
            for name, variable in groups[path].variables.items()
            if name not in dataset.variables
            if not variable.ndim or dict(variable.sizes) == {name: dataset.sizes.get(name)}
        }
        dataset = dataset.assign_coords(inherited)
    return dataset


def _find_bottom_up_dimension(dataset: xr.Dataset, name: str) -> str | None:
    """Return the row dimension of a raster that GDAL stored, by default, with its top row last."""
    row_dimension = str(dataset[name].dims[-2])
    if "GDAL" not in dataset.attrs:
        return None
    if row_dimension not in dataset.variables:
        return row_dimension
    y = dataset.variables[row_dimension].values
    return row_dimension if y[0] < y[-1] else None


def _reverse_dimension(data: Any, dimension: str | None) -> Any:
    return data.isel({dimension: slice(None, None, -1)}) if dimension else data


def _add_default_fill_value(array: LabeledArray) -> LabeledArray:
    default = _DEFAULT_FILL_VALUES.get(array.dtype.name)
    if default is None or {"_FillValue", "missing_value", "_Unsigned"} & array.attributes.keys():
        return array
    return replace(array, attributes={**array.attributes, "_FillValue": default})
