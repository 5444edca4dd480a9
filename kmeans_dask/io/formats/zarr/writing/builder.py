"""Creation of an output's metadata with zarr-python, in memory.

Keeping it out of the store until all chunks exist means that a partial output never opens.
"""

import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from kmeans_dask.core.pixels import Array, make_full_window
from kmeans_dask.io.formats.zarr.compat import suppress_zarr_warnings
from kmeans_dask.io.formats.zarr.detection import JsonObject, ZarrFormat
from kmeans_dask.io.formats.zarr.writing.staged import ZSTD_LEVEL, StagedArray
from kmeans_dask.io.storage import ZARR_NODE_METADATA_NAMES

# Chunks and attributes precede these, so a node is complete as soon as it can be opened.
_WRITE_ORDER = dict.fromkeys(ZARR_NODE_METADATA_NAMES, 1) | {".zmetadata": 2}


class HierarchyBuilder:
    """A group whose arrays have their chunks in `store_directory`.

    `existing_files` holds the group's current metadata files by key, if it is being updated.
    """

    def __init__(
        self,
        store_directory: str,
        zarr_format: ZarrFormat,
        existing_files: Mapping[str, bytes] | None = None,
    ) -> None:
        self._store_directory = store_directory
        self._zarr_format: ZarrFormat = zarr_format
        self._files: dict[str, Any] = {}
        self._store = MemoryStore(self._files)
        self._group = zarr.create_group(self._store, zarr_format=zarr_format)
        if existing_files:
            self._files |= {key: Buffer.from_bytes(data) for key, data in existing_files.items()}
            self._group = zarr.open_group(self._store, mode="r+", zarr_format=zarr_format)

    @property
    def attributes(self) -> JsonObject:
        return self._group.attrs.asdict()

    def update_attributes(self, attributes: JsonObject) -> None:
        self._group = self._group.update_attributes(_to_json_types(attributes))

    def add_array(self, array: StagedArray, attributes: JsonObject | None = None) -> None:
        """Create the metadata for the chunks of `array`."""
        self._create_array(array, attributes or {})

    def add_small_array(
        self,
        path: str,
        values: Array,
        dimension_names: Sequence[str],
        attributes: JsonObject | None = None,
    ) -> None:
        """Create an array that holds `values` in a single chunk."""
        array = StagedArray(
            store_directory=self._store_directory,
            path=path,
            shape=values.shape,
            chunk_shape=values.shape,
            dtype=values.dtype,
            dimension_names=tuple(dimension_names),
            zarr_format=self._zarr_format,
        )
        zarr_array = self._create_array(array, attributes or {})
        if self._zarr_format == 3:
            zarr_array[...] = values
        else:  # Only `StagedArray` adds a checksum in Zarr 2.
            array.write_window(make_full_window(values.shape), values)

    def consolidate_metadata(self) -> None:
        """Copy all metadata to the root. Without it, xarray emits a warning."""
        with suppress_zarr_warnings():
            zarr.consolidate_metadata(self._store, zarr_format=self._zarr_format)

    def export_files(self) -> dict[str, bytes]:
        """Return the files by key, in the order to write them: the root's metadata is last."""

        def get_sort_key(key: str) -> tuple[bool, int, str]:
            return "/" not in key, _WRITE_ORDER.get(posixpath.basename(key), 0), key

        return {key: self._files[key].to_bytes() for key in sorted(self._files, key=get_sort_key)}

    def _create_array(self, array: StagedArray, attributes: JsonObject) -> zarr.Array[Any]:
        format_options: dict[str, Any]
        if self._zarr_format == 3:
            format_options = {
                "dtype": str if array.dtype.kind == "U" else array.stored_dtype,
                "compressors": ZstdCodec(level=ZSTD_LEVEL, checksum=True),
                "chunk_key_encoding": {"name": "default", "separator": "/"},
                "dimension_names": array.dimension_names,
            }
        else:
            attributes = {"_ARRAY_DIMENSIONS": array.dimension_names, **attributes}
            format_options = {
                "dtype": array.stored_dtype,
                # Older readers reject a `checksum` option, but verify a frame that has a checksum.
                "compressors": {"id": "zstd", "level": ZSTD_LEVEL},
                "chunk_key_encoding": {"name": "v2", "separator": "/"},
                "order": "C",
            }
        return self._group.create_array(
            array.path,
            shape=array.shape,
            chunks=array.chunk_shape,
            fill_value=array.fill_value,
            attributes=_to_json_types(attributes),
            config={"write_empty_chunks": True},
            **format_options,
        )


def _to_json_types(attributes: JsonObject) -> JsonObject:
    """Convert the NumPy values in `attributes` to built-in types, and other objects to strings."""

    def convert_value(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    return dict(json.loads(json.dumps(attributes, default=convert_value)))
