import gc
import tracemalloc

import numpy as np
import pytest
import tifffile

from kmeans_dask.io.formats.tiff.tifffile_internals import (
    disable_segment_padding,
    release_page_tables,
)


@pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {"rowsperstrip": 16}])
def test_short_segment_raises_instead_of_being_padded(tmp_path, layout):
    image = np.arange(256, dtype=np.uint8).reshape(16, 16)
    tifffile.imwrite(path := tmp_path / "in.tif", image, **layout)
    short_data = image.tobytes()[:100]
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.decode(short_data, 0)[0].size == image.size
    with tifffile.TiffFile(path) as file:
        disable_segment_padding(page := file.pages.first)
        np.testing.assert_array_equal(page.decode(image.tobytes(), 0)[0].squeeze(), image)
        with pytest.raises(EOFError, match="too few pixels"):
            page.decode(short_data, 0)


def test_page_tables_are_freed_without_garbage_collection(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", np.zeros((20_000, 1), np.uint8), rowsperstrip=1)
    gc.disable()
    tracemalloc.start()
    try:
        with tifffile.TiffFile(path) as file:
            assert len(file.pages.first.dataoffsets) == 20_000
            bytes_before, _ = tracemalloc.get_traced_memory()
            release_page_tables(file.pages.first)
            bytes_after, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert bytes_after < bytes_before / 4
