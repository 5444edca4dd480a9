"""Discovery of the images in a store, and selection of one by `variable` and `level`."""

import math
import posixpath
import re
from collections import defaultdict, deque
from dataclasses import dataclass

from kmeans_dask.errors import InputError
from kmeans_dask.io.formats.zarr.detection import SIGNATURE_ATTRIBUTE
from kmeans_dask.io.formats.zarr.nodes import ArrayNode, GroupNode, Node, open_node, open_parent
from kmeans_dask.io.formats.zarr.ome import Multiscale
from kmeans_dask.io.formats.zarr.variables import get_pyramid_layout
from kmeans_dask.io.labeled.description import get_auxiliary_names
from kmeans_dask.io.labeled.interpretation import select_variable
from kmeans_dask.settings import ReadOptions

_LEVEL_COMPONENT = re.compile(r"(?:^|(?<=/))(?:s|scale|level)?_?\d+(?:/|$)")
_MAX_SEARCH_DEPTH = 6  # Bounds the search in a directory that links to itself.
_DOWNSAMPLING_FACTORS = (2, 3, 4, 5, 8)


@dataclass(frozen=True)
class ZarrImage:
    level_paths: tuple[str, ...]
    """The array of each pyramid level, from the highest resolution to the lowest."""
    multiscale: Multiscale | None = None


def select_arrays(root: Node, options: ReadOptions) -> list[tuple[ArrayNode, Multiscale | None]]:
    """Return the array of each page. Only this package's outputs have more than one."""
    page_paths = root.attributes.get(SIGNATURE_ATTRIBUTE, {}).get("images")
    if page_paths and options.variable is None:
        images = [ZarrImage((path,)) for path in page_paths]
    else:
        images = [select_image(root, options.variable)]
    return [(_open_level(root, image, options.level), image.multiscale) for image in images]


def select_image(root: Node, variable: str | None) -> ZarrImage:
    """Return the image at the path `variable` in `root`, or else the only image."""
    if not isinstance(root, GroupNode):
        return _make_single_level_image(root)
    if variable and {".", ".."}.isdisjoint(variable.split("/")):
        node = root.open_child(variable)
        if isinstance(node, ArrayNode):
            return _make_single_level_image(node)
        if isinstance(node, GroupNode) and len(nested_images := _find_images(node)) == 1:
            return next(iter(nested_images.values()))
    images = _find_images(root)
    try:
        return images[select_variable(root.store.location, list(images), variable)]
    except InputError as error:
        if variable or not images or any(image.multiscale for image in images.values()):
            raise
        first, second, *_ = (posixpath.join(root.store.location, name) for name in images)
        raise InputError(
            f"{error} To use them as bands, pass `stack=True` and the inputs {first} {second}"
        ) from None


def _open_level(root: Node, image: ZarrImage, level: int) -> ArrayNode:
    if level >= (level_count := len(image.level_paths)):
        levels = "only level 0" if level_count == 1 else f"levels 0 to {level_count - 1}"
        raise InputError(f"{root.store.location} has {levels}, but `level` is {level}.")
    path = image.level_paths[level]
    node = root if path == root.path else open_node(root.store, path, root.zarr_format)
    if not isinstance(node, ArrayNode):
        raise InputError(
            f"{root.store.location} lists the array {path!r}, which does not exist. "
            "Copy the complete store, or choose another `level`."
        )
    return node


def _make_single_level_image(array: Node) -> ZarrImage:
    """Wrap `array`. If it is a level of an OME-Zarr image, its parent describes its axes."""
    multiscale = Multiscale.from_node(open_parent(array))
    is_level = multiscale is not None and array.path in multiscale.level_paths
    return ZarrImage((array.path,), multiscale if is_level else None)


def _find_images(root: GroupNode) -> dict[str, ZarrImage]:
    images: dict[str, ZarrImage] = {}
    arrays: list[ArrayNode] = []
    pending_groups = deque([root])
    while pending_groups:
        group = pending_groups.popleft()
        if multiscale := Multiscale.from_node(group):
            images[group.path or "/"] = ZarrImage(multiscale.level_paths, multiscale)
        elif get_pyramid_layout(group):
            images |= _find_geozarr_images(group)
        elif group.path.count("/") < _MAX_SEARCH_DEPTH:
            children = group.open_children()
            pending_groups += [node for node in children.values() if isinstance(node, GroupNode)]
            arrays += _select_data_variables(group, children)
    return images | _group_into_pyramids(arrays)


def _find_geozarr_images(pyramid: GroupNode) -> dict[str, ZarrImage]:
    """Return the images of a GeoZarr pyramid, whose levels are arrays or groups of variables."""
    level_paths = defaultdict(list)
    for path in get_pyramid_layout(pyramid):
        level = open_node(pyramid.store, path, pyramid.zarr_format)
        if isinstance(level, GroupNode):
            for array in _select_data_variables(level, level.open_children()):
                name = posixpath.join(pyramid.path, posixpath.basename(array.path))
                level_paths[name].append(array.path)
        else:
            level_paths[pyramid.path or "/"].append(path)
    return {name: ZarrImage(tuple(paths)) for name, paths in level_paths.items()}


def _select_data_variables(group: GroupNode, children: dict[str, Node]) -> list[ArrayNode]:
    """Return the numeric arrays of two or more axes that are not CF coordinates or bounds."""
    auxiliary_names = {
        name
        for node in (group, *children.values())
        for name in get_auxiliary_names(node.attributes)
    }
    return [
        node
        for name, node in children.items()
        if isinstance(node, ArrayNode) and name not in auxiliary_names
        if len(node.shape) >= 2 and node.dtype.kind in "biuf"
    ]


def _group_into_pyramids(arrays: list[ArrayNode]) -> dict[str, ZarrImage]:
    """Combine the downsampled `arrays` whose paths differ only by a level number."""
    arrays_by_name = defaultdict(list)
    for array in arrays:
        arrays_by_name[_LEVEL_COMPONENT.sub("", array.path, count=1).strip("/")].append(array)
    images = {}
    for name, members in arrays_by_name.items():
        levels = sorted(members, key=lambda array: -math.prod(array.shape))
        if len(levels) > 1 and all(map(_is_downsampled, levels[:-1], levels[1:], strict=True)):
            images[name or "/"] = ZarrImage(tuple(array.path for array in levels))
        else:
            images |= {array.path: ZarrImage((array.path,)) for array in members}
    return images


def _is_downsampled(fine: ArrayNode, coarse: ArrayNode) -> bool:
    if len(fine.shape) != len(coarse.shape):
        return False
    changed_lengths = [
        (old, new) for old, new in zip(fine.shape, coarse.shape, strict=True) if old != new
    ]
    return len(changed_lengths) >= 2 and any(
        all(new in (old // factor, -(-old // factor)) for old, new in changed_lengths)
        for factor in _DOWNSAMPLING_FACTORS
    )
