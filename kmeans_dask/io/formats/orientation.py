"""The eight Exif and TIFF orientations. The first two axes of an array are height and width."""

from kmeans_dask.core.pixels import Array, Shape, Window

# The operations that orient a stored image, in order: (flip rows, flip columns, transpose).
_OPERATIONS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def _get_operations(orientation: int) -> tuple[bool, bool, bool]:
    # Cameras also write 0 and other undefined values, which viewers treat as the identity.
    return _OPERATIONS.get(orientation, (False, False, False))


def is_identity_orientation(orientation: int) -> bool:
    """Return whether `orientation` leaves the stored image unchanged."""
    return orientation not in _OPERATIONS


def swaps_axes(orientation: int) -> bool:
    """Return whether `orientation` swaps height and width, and so the two resolutions."""
    return _get_operations(orientation)[2]


def get_oriented_shape(stored_shape: Shape, orientation: int) -> Shape:
    """Return the height and width after `orientation` is applied."""
    return stored_shape[::-1] if swaps_axes(orientation) else stored_shape


def apply_orientation(stored: Array, orientation: int) -> Array:
    """Return an oriented view of `stored`, which is a stored image or a window of one."""
    flip_rows, flip_columns, transpose = _get_operations(orientation)
    flipped = stored[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
    return flipped.swapaxes(0, 1) if transpose else flipped


def get_stored_window(window: Window, stored_shape: Shape, orientation: int) -> Window:
    """Map `window` from oriented coordinates to stored coordinates."""
    return _flip_window(
        window[::-1] if swaps_axes(orientation) else window, stored_shape, orientation
    )


def get_oriented_window(window: Window, stored_shape: Shape, orientation: int) -> Window:
    """Map `window` from stored coordinates to oriented coordinates."""
    flipped = _flip_window(window, stored_shape, orientation)
    return flipped[::-1] if swaps_axes(orientation) else flipped


def _flip_window(window: Window, shape: Shape, orientation: int) -> Window:
    return tuple(
        slice(length - axis.stop, length - axis.start) if flip else axis
        for axis, length, flip in zip(window, shape, _get_operations(orientation)[:2], strict=True)
    )
