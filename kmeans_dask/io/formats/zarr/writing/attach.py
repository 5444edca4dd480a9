"""The writer that adds a segmentation to the `labels` group of its OME-Zarr input."""

import contextlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kmeans_dask.core.pixels import Shape
from kmeans_dask.errors import OutputError, UsageError
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.detection import JsonObject, ZarrFormat, is_zarr
from kmeans_dask.io.formats.zarr.images import select_image
from kmeans_dask.io.formats.zarr.nodes import ArrayNode, open_node, open_root
from kmeans_dask.io.formats.zarr.ome import Multiscale
from kmeans_dask.io.formats.zarr.reader import wrap_zarr_errors
from kmeans_dask.io.formats.zarr.writing.builder import HierarchyBuilder
from kmeans_dask.io.formats.zarr.writing.consolidated import (
    update_enclosing_metadata,
    update_image_metadata,
)
from kmeans_dask.io.formats.zarr.writing.multiscale import MultiscaleWriter
from kmeans_dask.io.formats.zarr.writing.publish import write_files
from kmeans_dask.io.formats.zarr.writing.pyramid import Pyramid

_VALID_LABEL_NAME = re.compile(r"(?!__|zarr\.json$)\w[\w .+-]*")


def check_label_name(name: str) -> None:
    """Raise `UsageError` if `name` cannot be that of a Zarr group."""
    if not _VALID_LABEL_NAME.fullmatch(name):
        raise UsageError(
            f"`attach` is {name!r}. Use letters, digits, '-' and '_', as in 'tissue-8'."
        )


def get_attached_output_path(input: str, name: str, variable: str | None = None) -> str:
    """Return the location of the label image `name` of the OME-Zarr image in `input`."""
    check_label_name(name)
    image = None
    if is_zarr(input):
        with wrap_zarr_errors(input):
            image = select_image(open_root(input), variable).multiscale
    if image is None or image.group.store.zip_root is not None:
        problem = "is not an OME-Zarr image" if image is None else "is zipped"
        raise UsageError(
            f"{input} {problem}, so `attach` cannot add labels to it. "
            "Write an output whose name ends in .ome.zarr instead."
        )
    return posixpath.join(image.group.store.location, image.group.path, "labels", name)


@dataclass(frozen=True, kw_only=True)
class AttachedLabelsWriter(MultiscaleWriter):
    """Writes to `get_attached_output_path`, with the version, axes and levels of the image."""

    is_plate_field: bool = False
    """If set, the driver updates the groups above the image, which the tasks of a job share."""

    def __post_init__(self) -> None:
        if not self.is_segmentation:
            raise UsageError("`attach` adds labels, so it is only valid with segment.")
        with wrap_zarr_errors(self._image_location):
            _ = self._pyramid  # Cache the image's metadata, so that workers do not read it.

    @property
    def zarr_format(self) -> ZarrFormat:
        return self._image.group.zarr_format

    def get_pyramid(self, page_index: int) -> Pyramid:
        return self._pyramid

    def build_hierarchy(self, builder: HierarchyBuilder) -> None:
        source = self._image.metadata
        version: JsonObject = {"version": self._version} if self.zarr_format == 2 else {}
        datasets = [
            {"path": str(level), **_copy_transformations(dataset, str(level))}
            for level, dataset in enumerate(source["datasets"])
        ]
        multiscale: JsonObject = {
            **version,
            "name": self._label_name,
            **{key: source[key] for key in ("axes", "coordinateSystems") if key in source},
            "datasets": datasets,
            # In 0.6, these may refer to other groups by paths relative to the image.
            **({} if "coordinateSystems" in source else _copy_transformations(source)),
        }
        image_label: JsonObject = {
            "version": self._version,
            **self.make_label_legend(),
            "source": {"image": "../../"},
        }
        attributes: JsonObject = {"multiscales": [multiscale], "image-label": image_label}
        if self.zarr_format == 3:
            attributes["version"] = self._version
        self.add_multiscale(builder, attributes)

    def distribute_commit(
        self, encoded_regions: Sequence[bytes], parallel_map: storage.ParallelMap
    ) -> None:
        super().distribute_commit(encoded_regions, parallel_map)
        self._register_label_name()  # Last, because viewers open every name that is listed.
        update_image_metadata(self.output, self.zarr_format)
        if not self.is_plate_field:
            update_enclosing_metadata([self.output], self.zarr_format)

    def _register_label_name(self) -> None:
        """Add the output's name to the `labels` attribute, and create that group if necessary."""
        directory = f"{self._image_location}/labels"
        keys = ["zarr.json"] if self.zarr_format == 3 else [".zattrs", ".zgroup"]
        existing_files = {}
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                existing_files[key] = storage.read_bytes(f"{directory}/{key}")
        builder = HierarchyBuilder(directory, self.zarr_format, existing_files)
        ome_attributes = attributes = builder.attributes
        if self.zarr_format == 3:
            ome_attributes = attributes.setdefault("ome", {"version": self._version})
        names = ome_attributes.get("labels", [])
        if self._label_name not in names or len(existing_files) < len(keys):
            ome_attributes["labels"] = list(dict.fromkeys([*names, self._label_name]))
            builder.update_attributes(attributes)
            write_files(directory, builder.export_files())

    @property
    def _version(self) -> str:
        return self._image.version or ("0.5" if self.zarr_format == 3 else "0.4")

    @property
    def _label_name(self) -> str:
        return posixpath.basename(self.output)

    @property
    def _image_location(self) -> str:
        return posixpath.dirname(posixpath.dirname(self.output)) or "."

    @cached_property
    def _image(self) -> Multiscale:
        if (image := Multiscale.from_node(open_root(self._image_location))) is None:
            raise ValueError("it is not an OME-Zarr image")
        return image

    @cached_property
    def _pyramid(self) -> Pyramid:
        page, names = self.pages[0], self._image.axis_names
        # The specification requires the band axis to remain, with length 1.
        axis_indices = {name: index for index, name in enumerate(page.axes, start=1)}
        axis_order = tuple(axis_indices.get(name, len(page.axes) + 1) for name in names)
        shapes = [
            tuple(size if name in page.axes else 1 for name, size in zip(names, shape, strict=True))
            for shape in map(self._read_level_shape, self._image.level_paths)
        ]
        label_shape = tuple((1, *page.shape, 1)[axis] for axis in axis_order)
        if label_shape not in shapes or not set(page.axes) <= set(names):
            raise OutputError(
                f"No level of {self._image_location} has the shape {page.shape} of the labels."
            )
        levels = [self.make_level(str(index), shape, names) for index, shape in enumerate(shapes)]
        base_level = shapes.index(label_shape)
        return Pyramid.from_levels(levels, axis_order, self.get_region_shape(0), base_level)

    def _read_level_shape(self, level_path: str) -> Shape:
        level = open_node(self._image.group.store, level_path, self.zarr_format)
        if not isinstance(level, ArrayNode):
            raise ValueError(f"its level {level_path!r} is missing")
        return level.shape


def _copy_transformations(metadata: JsonObject, level_path: str = "") -> JsonObject:
    """Return the transformations of a multiscale or of its level `level_path`, under their key."""
    transformations = []
    for transformation in metadata.get("coordinateTransformations") or ():
        if source := transformation.get("input"):  # Since 0.6, it names the level's array.
            source = {"path": level_path} if isinstance(source, dict) else level_path
            transformations.append(transformation | {"input": source})
        elif transformation.get("type") in ("scale", "translation"):
            transformations.append(transformation)
    return {"coordinateTransformations": transformations} if transformations else {}
