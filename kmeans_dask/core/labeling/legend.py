"""The names and colours that a user assigns to the clusters of a segmentation."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from kmeans_dask.core.labeling.class_colors import get_class_colors
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array

if TYPE_CHECKING:  # It imports numba, which the rerun of a finished job does not need.
    from kmeans_dask.core.labeling.pixel_labels import WindowLabels


@dataclasses.dataclass(frozen=True)
class Legend:
    """A mapping from clusters to named classes. Several clusters may form one class."""

    class_indices: tuple[int, ...]
    """For each cluster, the index of its class."""
    names: tuple[str, ...]
    colors: tuple[tuple[int, ...] | None, ...]
    """The RGB colour of each class, or None for that of its first cluster."""

    def merge_labels(self, labels: WindowLabels, n_clusters: int) -> WindowLabels:
        """Replace each cluster with its class, and the nodata label with the class count."""
        table = np.array([*self.class_indices[:n_clusters], len(self.names)], np.uint16)
        return labels._replace(
            pixel_labels=table[labels.pixel_labels], point_labels=table[labels.point_labels]
        )

    def merge_centers(self, palette: BasePalette) -> Array:
        """Return the mean of the centres of each class, weighted by their fitted pixel counts."""
        indices = np.array(self.class_indices[: palette.n_clusters])
        weights = np.ones(len(indices)) if palette.counts is None else np.maximum(palette.counts, 1)
        shares = weights / np.bincount(indices, weights)[indices]
        centers = np.zeros((len(self.names), palette.centers.shape[1]))
        np.add.at(centers, indices, palette.centers * shares[:, None])
        return centers

    def resolve_colors(self, palette: BasePalette | None) -> Array:
        """Return the opaque uint8 RGBA colour of each class."""
        colors = np.full((len(self.names), 4), 255, np.uint8)
        colors[:, :3] = 128  # An image with few distinct values leaves classes without a cluster.
        if palette:
            indices, clusters = np.unique(
                self.class_indices[: palette.n_clusters], return_index=True
            )
            colors[indices] = get_class_colors(palette)[clusters]
        for index, color in enumerate(self.colors):
            if color:
                colors[index, :3] = color
        return colors
