"""The nearest-centre search, which assigns the labels of both fitting and prediction."""

import functools

import numpy as np

from kmeans_dask.core.distance import Distance
from kmeans_dask.core.pixels import Array
from kmeans_dask.core.points import as_kernel_input
from kmeans_dask.core.search.screening import ALL_ROWS, Screen, make_screens
from kmeans_dask.kernels.counting import KEY_BATCH_SIZE, KEY_COUNT
from kmeans_dask.kernels.jit import MAX_COLOR_BAND_COUNT, make_static_length
from kmeans_dask.kernels.labeling import cubes
from kmeans_dask.kernels.missing_bands import label_by_valid_bands
from kmeans_dask.kernels.nearest import BAND_STRIDE, POINT_BATCH_SIZE, label_points
from kmeans_dask.kernels.simd import LANE_COUNT

# Outside this range, squared differences would underflow or overflow in float32.
_MIN_FLOAT32_MAGNITUDE, _MAX_FLOAT32_MAGNITUDE = 1e-10, 1e15
# With more centres than this, bounding boxes along the rows of an image prune faster than a screen.
_MAX_SCREENED_CENTERS_PER_BAND = 64
# Below this many multiply-adds, a direct search takes less time than preparing a screen.
_MIN_SCREENING_WORK = 2**19
_CAST_ROWS = 16 * POINT_BATCH_SIZE
_NO_MARGINS = np.empty(0, np.float32)


def round_up_to_multiple(value: int, multiple: int = LANE_COUNT) -> int:
    return -(-value // multiple) * multiple


def to_padded_columns(rows: Array, dtype: type[np.floating] | np.dtype[np.floating]) -> Array:
    """Transpose `rows`, padded to a multiple of `LANE_COUNT` with copies of the last row."""
    columns = np.empty((rows.shape[1], round_up_to_multiple(len(rows))), dtype)
    columns[:, : len(rows)] = rows.T
    columns[:, len(rows) :] = rows[-1:].T
    return columns


def select_distance_dtype(feature_dtype: np.dtype[np.generic], centers: Array) -> type[np.floating]:
    """Return the dtype in which distances from features of `feature_dtype` are computed."""
    if feature_dtype == np.float32:
        magnitudes = np.abs(centers)
        fits_float32 = (
            magnitudes.max() < _MAX_FLOAT32_MAGNITUDE
            and not magnitudes[magnitudes < _MIN_FLOAT32_MAGNITUDE].any()
        )
        return np.float32 if fits_float32 else np.float64
    # A single band is labelled through a lookup table, so float64 is cheap, and it makes the labels
    # agree exactly with the reported class bounds.
    return np.float32 if feature_dtype.itemsize <= 2 and centers.shape[1] > 1 else np.float64


def supports_screening(centers: Array, distance: Distance) -> bool:
    """Return whether a search for `centers` is fastest with screens, not with bounding boxes."""
    n_clusters, band_count = centers.shape
    return (
        not (distance.l1 or distance.skips_nan)
        and band_count > MAX_COLOR_BAND_COUNT
        and n_clusters <= _MAX_SCREENED_CENTERS_PER_BAND * band_count
    )


class NearestCenterSearch:
    """Finds the nearest of `centers` to features of `dtype`. Ties go to the lowest index.

    Threads may share an instance.
    """

    def __init__(self, centers: Array, distance: Distance, dtype: np.dtype[np.generic]) -> None:
        self.n_clusters, band_count = centers.shape
        distance_dtype = select_distance_dtype(dtype, centers)
        self.l1, self._skips_nan = distance.l1, distance.skips_nan
        self.scale = np.array(distance.scale or (1,) * band_count, distance_dtype)
        self.center_columns = to_padded_columns(centers, distance_dtype)
        if distance.scale:
            self.center_columns *= self.scale[:, None]
        self._is_screened = supports_screening(centers, distance)
        self._screens: list[Screen] = []
        self._min_work, self._row_count = _MIN_SCREENING_WORK, 0

    def __call__(self, features: Array) -> Array:
        """Return the uint16 label of each row of `features`."""
        if self._skips_nan:
            return self.label_by_valid_bands(features)[0]
        if not self._is_screened:
            return self._label_exactly(features)
        self.prepare_screens(features)
        labels = np.empty(round_up_to_multiple(len(features)), np.uint16)
        self.label_by_screens(features, ALL_ROWS, _NO_MARGINS, labels, _NO_MARGINS)
        return labels[: len(features)]

    def label_by_valid_bands(self, features: Array) -> tuple[Array, Array]:
        """Return the label of each row, and its distance over the bands that are not NaN."""
        labels = np.empty(round_up_to_multiple(len(features)), np.uint16)
        distances = np.empty(len(labels), self.scale.dtype)
        columns, column_mask = np.zeros((2, features.shape[1], LANE_COUNT), self.scale.dtype)
        arguments = as_kernel_input(features), as_kernel_input(self.scaled_centers), self.scale
        label_by_valid_bands(*arguments, self.l1, columns, column_mask, labels, distances)
        return labels[: len(features)], distances[: len(features)]

    def prepare_screens(self, features: Array) -> None:
        """Choose the screens for points such as `features`, each time their total quadruples."""
        self._row_count = row_count = self._row_count + len(features)
        work = row_count * self.center_columns.size
        if work >= self._min_work and len(features):
            self._screens = make_screens(self.scaled_centers, self.scale, features, row_count)
            self._min_work = 4 * work

    def label_by_screens(
        self,
        features: Array,
        rows: Array,
        diameters: Array,
        labels: Array,
        margins: Array,
        screens: list[Screen] | None = None,
    ) -> None:
        """Label `rows` with the first screen, its undecided rows with the next, and so on.

        The exact formula labels the last rows, with margins of 0. `kernels.screening.screen_points`
        describes the parameters.
        """
        screens = self._screens if screens is None else screens
        if not screens:
            row_count = len(rows) or len(features)
            for start in range(0, row_count, _CAST_ROWS):
                batch = slice(start, min(start + _CAST_ROWS, row_count))
                # In the dtype of the distances, so that other dtypes need no compilation.
                batch_features = features[rows[batch] if len(rows) else batch]
                labels[batch] = self._label_exactly(batch_features.astype(self.scale.dtype))
            margins[:row_count] = 0
            return
        undecided = screens[0].label_rows(features, rows, diameters, labels, margins)
        if count := len(undecided):
            next_labels = np.empty(round_up_to_multiple(count), np.uint16)
            next_margins = np.empty(len(next_labels) if len(margins) else 0, np.float32)
            next_rows = rows[undecided] if len(rows) else undecided
            self.label_by_screens(
                features, next_rows, diameters, next_labels, next_margins, screens[1:]
            )
            labels[undecided] = next_labels[:count]
            if len(margins):
                margins[undecided] = next_margins[:count]

    def _label_exactly(self, features: Array) -> Array:
        labels = self.label_by_batches(features, self.allocate_bounding_boxes(features))
        return labels[: len(features)]

    def label_by_cubes(self, pixels: Array) -> Array:
        """Return the same labels through a lookup table that is filled one colour cube at a time.

        This requires 3 bands of uint8, and at most 256 centres.
        """
        labels = np.empty(len(pixels), np.uint16)
        bounding_box = np.empty((3, 2), self.scale.dtype)
        key_batch = np.empty(KEY_BATCH_SIZE, np.uint32)
        cube_flags, table = np.zeros(cubes.CUBE_COUNT, np.uint8), np.empty(KEY_COUNT, np.uint8)
        buffers = bounding_box, *self.allocate_buffers(), key_batch, cube_flags, table
        samples = as_kernel_input(pixels).ravel()
        cubes.label_by_cubes(samples, *self.center_arguments, *buffers, labels)
        return labels

    def allocate_bounding_boxes(self, features: Array) -> Array:
        """Return an uninitialized bounding box for each batch of `POINT_BATCH_SIZE` rows."""
        batch_count = -(-len(features) // POINT_BATCH_SIZE)
        return np.empty((batch_count, features.shape[1], 2), self.scale.dtype)

    def label_by_batches(
        self, features: Array, bounding_boxes: Array, reuse_boxes: bool = False
    ) -> Array:
        """Return the labels of `features`, padded to a multiple of `POINT_BATCH_SIZE`.

        This fills `bounding_boxes`, unless `reuse_boxes` says that an earlier call did.
        """
        labels = np.empty(len(bounding_boxes) * POINT_BATCH_SIZE, np.uint16)
        label_points(
            as_kernel_input(features),
            *self.center_arguments,
            () if self._is_screened else make_static_length(features.shape[1]),
            bounding_boxes,
            reuse_boxes,
            *self.allocate_buffers(),
            labels,
        )
        return labels

    def allocate_buffers(self) -> tuple[Array, Array, Array]:
        """Return the scratch space of the pruning kernels."""
        (band_count, padded_count), dtype = self.center_columns.shape, self.scale.dtype
        return (
            np.empty((band_count, BAND_STRIDE), dtype),
            np.empty(padded_count, dtype),
            np.empty(self.n_clusters, np.uint16),
        )

    @property
    def scaled_centers(self) -> Array:
        """The centres as the exact formula uses them, with one row each."""
        return self.center_columns[:, : self.n_clusters].T

    @property
    def center_arguments(self) -> tuple[Array, int, Array, bool]:
        """The arguments that describe the centres and the metric to a kernel."""
        return self.center_columns, self.n_clusters, self.scale, self.l1


def get_search(
    centers: Array, distance: Distance, dtype: np.dtype[np.generic]
) -> NearestCenterSearch:
    """Return a search that the blocks of a pass share, so that its screens are chosen only once."""
    if not supports_screening(centers, distance):
        return NearestCenterSearch(centers, distance, dtype)
    center_bytes = centers.astype(np.float64).tobytes()
    return _get_cached_search(center_bytes, len(centers), distance, dtype)


@functools.lru_cache(4)
def _get_cached_search(
    center_bytes: bytes, n_clusters: int, distance: Distance, dtype: np.dtype[np.generic]
) -> NearestCenterSearch:
    return NearestCenterSearch(np.frombuffer(center_bytes).reshape(n_clusters, -1), distance, dtype)
