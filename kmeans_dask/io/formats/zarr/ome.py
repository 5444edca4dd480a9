"""The metadata of an OME-Zarr image, versions 0.1 to 0.6."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.errors import InputError
from kmeans_dask.io.axes import AxisRole, get_axis_role
from kmeans_dask.io.formats.zarr.detection import JsonObject
from kmeans_dask.io.formats.zarr.nodes import ArrayNode, GroupNode, Node, open_node
from kmeans_dask.io.metadata import Spacing

_ROLES_BY_AXIS_TYPE: dict[str, AxisRole] = {"channel": "band", "time": "time"}
_KNOWN_VERSION = re.compile(r"0\.[1-6](?!\d)")  # A suffix marks a draft, as in 0.6.dev4.
_RGB_CHANNEL_COLORS = ["FF0000", "00FF00", "0000FF"]


@dataclass(frozen=True)
class Multiscale:
    """An image group and the first entry of its `multiscales`, which viewers display."""

    group: GroupNode
    metadata: JsonObject

    @classmethod
    def from_node(cls, node: Node | None) -> Multiscale | None:
        """Return None unless `node` is an OME-Zarr image. Raise if its version is unknown."""
        if not isinstance(node, GroupNode):
            return None
        entries = _get_ome_attributes(node).get("multiscales")
        if "ome" in node.attributes:
            _check_version(node, _get_ome_attributes(node).get("version"))
        if not (isinstance(entries, list) and entries and entries[0].get("datasets")):
            return None
        multiscale = cls(node, entries[0])
        if not {"axes", "coordinateSystems"} & multiscale.metadata.keys():
            # Pyramids of xarray datasets use the same key, but their levels are groups.
            first_level = open_node(node.store, multiscale.level_paths[0])
            if not isinstance(first_level, ArrayNode) or len(first_level.shape) != 5:
                return None
        _check_version(node, multiscale.version)
        return multiscale

    @property
    def version(self) -> str | None:
        version = _get_ome_attributes(self.group).get("version") or self.metadata.get("version")
        return None if version is None else str(version)

    def resolve_chunk_keys(self, level: ArrayNode) -> ArrayNode:
        """Return `level` with nested chunk keys if it omits the separator that 0.2 introduced."""
        if level.zarr_format == 3 or level.metadata.dimension_separator == "/":
            return level
        store, metadata_key = level.store, posixpath.join(level.path, ".zarray")
        if self.version == "0.1" or store.read_json(metadata_key).get("dimension_separator"):
            return level
        if store.has_flat_chunk_keys(level.path, len(level.shape)):  # Some writers keep them.
            return level
        return replace(level, metadata=replace(level.metadata, dimension_separator="/"))

    @property
    def level_paths(self) -> tuple[str, ...]:
        datasets = self.metadata["datasets"]
        return tuple(posixpath.join(self.group.path, str(dataset["path"])) for dataset in datasets)

    @property
    def axes(self) -> list[JsonObject]:
        """The axis objects. Version 0.3 has only names, and earlier versions imply `tczyx`."""
        axes = self.metadata.get("axes", "tczyx")
        if systems := self.metadata.get("coordinateSystems"):
            # In version 0.6, every level maps to one coordinate system, which has the axes.
            output = self.metadata["datasets"][0]["coordinateTransformations"][0]["output"]
            name = output["name"] if isinstance(output, dict) else output
            axes = {system["name"]: system["axes"] for system in systems}[name]
        return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]

    @property
    def axis_names(self) -> list[str]:
        return [axis["name"] for axis in self.axes]

    @property
    def axis_roles(self) -> list[AxisRole | None]:
        spatial_names = [axis["name"] for axis in self.axes if axis.get("type") == "space"]
        spatial_roles: dict[str, AxisRole] = {}
        if not {"x", "y"} <= set(map(get_axis_role, spatial_names)):
            spatial_roles = dict(zip(reversed(spatial_names), ("x", "y", "depth"), strict=False))
        return [
            _ROLES_BY_AXIS_TYPE.get(axis.get("type", ""), spatial_roles.get(axis["name"]))
            for axis in self.axes
        ]

    def compute_spacing(self, level_path: str) -> dict[str, Spacing]:
        """Compose the transformations of the level at `level_path` into a `Spacing` per axis."""
        dataset = self.metadata["datasets"][self.level_paths.index(level_path)]
        transformations = [*_flatten_sequences(dataset.get("coordinateTransformations") or ())]
        if "coordinateSystems" not in self.metadata:  # Otherwise they lead to other systems.
            transformations += self.metadata.get("coordinateTransformations") or ()
        if not transformations:
            return {}
        steps: Array = np.ones(len(self.axes))
        origins: Array = np.zeros(len(self.axes))
        for transformation in transformations:
            scale = np.asarray(transformation.get("scale", 1.0))
            steps, origins = steps * scale, origins * scale + transformation.get("translation", 0.0)
        return {
            axis["name"]: Spacing(float(step), axis.get("unit"), float(origin))
            for axis, step, origin in zip(self.axes, steps, origins, strict=True)
        }

    def get_band_names(self, band_count: int) -> tuple[str, ...]:
        channels = self._channels
        if len(channels) != band_count or not all("label" in channel for channel in channels):
            return ()
        return tuple(str(channel["label"]) for channel in channels)

    @property
    def is_rgb(self) -> bool:
        """Whether viewers render the channels as red, green and blue."""
        colors = [str(channel.get("color")).upper() for channel in self._channels]
        return colors == _RGB_CHANNEL_COLORS

    @property
    def _channels(self) -> list[JsonObject]:
        return list((_get_ome_attributes(self.group).get("omero") or {}).get("channels", ()))


def _check_version(group: GroupNode, version: object) -> None:
    if version is not None and not _KNOWN_VERSION.match(str(version)):
        raise InputError(
            f"{group.store.location} is OME-Zarr {version}, but only versions 0.1 to 0.6 are "
            "supported. Convert it to one of those."
        )


def _flatten_sequences(transformations: Iterable[JsonObject]) -> Iterator[JsonObject]:
    for transformation in transformations:
        if (kind := transformation.get("type")) == "sequence":
            yield from _flatten_sequences(transformation["transformations"])
        elif kind == "identity" or (kind in ("scale", "translation") and kind in transformation):
            yield transformation
        else:
            raise ValueError(f"a level has the unsupported transformation {transformation}")


def _get_ome_attributes(group: GroupNode) -> JsonObject:
    # Since 0.5, the attributes are under `ome`. Earlier versions have them at the top level.
    return dict(group.attributes.get("ome", group.attributes))
