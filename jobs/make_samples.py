"""Generate the inputs of the example jobs in jobs/samples/. No network access is required.

pip install ".[demo]" && python jobs/make_samples.py
"""

import functools
import shutil
from pathlib import Path

import numpy as np
import skimage.data
import tifffile
import zarr

SAMPLE_DIRECTORY = Path(__file__).parent / "samples"

# scikit-image includes these files. Its `data` module documents the source and the licence of each.
PHOTO_FILES = {
    "everyday": ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png"),
    "science": ("hubble_deep_field.jpg", "ihc.png", "retina.jpg", "rocket.jpg"),
}

SCENE_SIZE, TILE_SIZE = 2048, 256
# Synthetic reflectances x 10,000 in the blue, green, red, near-infrared and short-wave IR bands.
REFLECTANCES = {
    "water": (600, 500, 300, 200, 100),
    "sand": (1800, 2300, 2800, 3300, 3900),
    "grass": (500, 900, 700, 4200, 2300),
    "forest": (300, 500, 300, 2900, 1200),
    "rock": (1200, 1400, 1500, 1900, 2400),
    "snow": (8200, 8000, 7800, 6800, 600),
}
SEASON_SIZE, SEASON_DATE_COUNT = 256, 20
# The values of Sentinel-2's scene classification layer for the land covers above, and for cloud.
SCENE_CLASSIFICATION, CLOUD_CLASS = (6, 5, 4, 4, 5, 11), 9
GEOTIFF_TAGS = [
    (33550, "d", 3, (10, 10, 0)),  # ModelPixelScale: 10 m
    (33922, "d", 6, (0, 0, 0, 500_000, 5_200_000, 0)),  # ModelTiepoint
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32632)),  # UTM zone 32N
    (42113, "s", 0, "0"),  # GDAL_NODATA
]


def copy_photos(directory: Path) -> None:
    for subdirectory, names in PHOTO_FILES.items():
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for name in names:
            # copy2 preserves the mtime, so a finished job still skips the file after a rerun.
            shutil.copy2(Path(skimage.data.data_dir, name), directory / subdirectory)


def make_land_cover(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return indices into `REFLECTANCES` that depend on a random elevation."""
    y, x = np.ogrid[:size, :size]
    elevation = np.zeros((size, size))
    for wavelength in np.geomspace(size / 6, 8, 12):
        x_phase, y_phase = rng.uniform(0, 2 * np.pi, 2)
        elevation += (
            wavelength * np.sin(x / wavelength + x_phase) * np.sin(y / wavelength + y_phase)
        )
    return np.digitize(elevation, np.quantile(elevation, (0.2, 0.27, 0.55, 0.8, 0.94)))


def write_scene(path: Path, seed: int) -> None:
    """Write a five-band GeoTIFF with a no-data corner."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:SCENE_SIZE, :SCENE_SIZE]
    labels = make_land_cover(SCENE_SIZE, rng)
    values = np.array(list(REFLECTANCES.values()), np.uint16)[labels]
    values += rng.integers(0, 300, values.shape, np.uint16)
    values[x + y < SCENE_SIZE // 4] = 0
    tifffile.imwrite(
        path,
        values,
        photometric="minisblack",
        planarconfig="contig",
        tile=(TILE_SIZE, TILE_SIZE),
        metadata=None,
        extratags=GEOTIFF_TAGS,
    )


def write_season(path: Path) -> None:
    """Write a directory for each date, with one file per band and a cloud layer."""
    rng = np.random.default_rng(2)
    labels = make_land_cover(SEASON_SIZE, rng)
    y, x = np.ogrid[:SEASON_SIZE, :SEASON_SIZE]
    snow, grass = map(list(REFLECTANCES).index, ("snow", "grass"))
    for index in range(SEASON_DATE_COUNT):
        # The snow retreats from the south during the season.
        cover = np.where((labels == grass) & (y < SEASON_SIZE - 20 * index), snow, labels)
        values = np.array(list(REFLECTANCES.values()), np.uint16)[cover]
        classification = np.array(SCENE_CLASSIFICATION, np.uint8)[cover[::2, ::2]]
        cloud_y, cloud_x, radius = rng.uniform((0, 0, 20), (SEASON_SIZE, SEASON_SIZE, 70))
        is_cloud = np.hypot(y // 2 * 2 - cloud_y, x // 2 * 2 - cloud_x) < radius
        values[is_cloud], classification[is_cloud[::2, ::2]] = 9000, CLOUD_CLASS
        values += rng.integers(0, 300, values.shape, np.uint16)
        layers = dict(zip(("B02", "B03", "B04", "B08"), np.moveaxis(values, -1, 0), strict=False))
        layers |= {"B11": values[::2, ::2, 4], "SCL": classification}
        directory = path / str(np.datetime64("2025-04-01") + np.timedelta64(5 * index, "D"))
        directory.mkdir(parents=True, exist_ok=True)
        for name, layer in layers.items():
            pixel_size = 10 * SEASON_SIZE // len(layer)
            tags = [(33550, "d", 3, (pixel_size, pixel_size, 0)), *GEOTIFF_TAGS[1:]]
            tifffile.imwrite(directory / f"{name}.tif", layer, metadata=None, extratags=tags)


def write_slide(path: Path) -> None:
    """Write scikit-image's stained tissue image as OME-Zarr 0.5, with an arbitrary pixel size."""
    group, datasets = zarr.create_group(path, overwrite=True), []
    for level in range(2):
        stride = 2**level
        values = skimage.data.immunohistochemistry()[::stride, ::stride].transpose(2, 0, 1)
        group.create_array(str(level), data=values, dimension_names=list("cyx"))
        scale = {"type": "scale", "scale": [1, stride / 2, stride / 2]}
        datasets.append({"path": str(level), "coordinateTransformations": [scale]})
    spatial_axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    multiscale = {"axes": [{"name": "c", "type": "channel"}, *spatial_axes], "datasets": datasets}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}


def write_ndvi_series(path: Path) -> None:
    """Write 24 dates of a vegetation index for fields of four crops, with 20% of cloud."""
    rng = np.random.default_rng(0)
    months = np.arange(24) / 2
    profiles = 1500 + 6500 * np.exp(-(((months - np.c_[[3, 5, 7, 9]]) / 1.5) ** 2))
    crops = rng.integers(len(profiles), size=(16, 16)).repeat(32, axis=0).repeat(32, axis=1)
    values = profiles[crops] + rng.normal(0, 500, (*crops.shape, len(months)))
    is_cloud = (rng.random((64, 64, len(months))) < 0.2).repeat(8, axis=0).repeat(8, axis=1)
    tifffile.imwrite(
        path,
        np.where(is_cloud, 0, values.clip(min=1)).astype(np.uint16),
        photometric="minisblack",
        planarconfig="contig",
        tile=(TILE_SIZE, TILE_SIZE),
        metadata=None,
        extratags=GEOTIFF_TAGS,
    )


def write_slide_tray(path: Path) -> None:
    """Write three OME-TIFF slides, each with a section of the stained tissue on glass."""
    path.mkdir(exist_ok=True)
    tissue, rng = skimage.data.immunohistochemistry(), np.random.default_rng(3)
    y, x = np.ogrid[-256:256, -256:256]
    for index, radius in enumerate((150, 200, 240)):
        is_section = np.hypot(x, 1.2 * y) < radius * (1 + 0.06 * np.sin(5 * np.arctan2(y, x)))
        glass = rng.integers(240, 248, tissue.shape, np.uint8)
        values = np.where(is_section[..., None], np.rot90(tissue, index) * 0.85, glass)
        tifffile.imwrite(
            path / f"section-{index + 1}.ome.tif",
            values.astype(np.uint8),
            tile=(TILE_SIZE, TILE_SIZE),
            metadata={"axes": "YXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5},
        )


def main() -> None:
    copy_photos(SAMPLE_DIRECTORY / "photos")
    writers = {
        "scene.tif": functools.partial(write_scene, seed=0),
        "next-scene.tif": functools.partial(write_scene, seed=1),
        "ndvi-series.tif": write_ndvi_series,
        "season": write_season,
        "slide.ome.zarr": write_slide,
        "tray": write_slide_tray,
    }
    for name, write_sample in writers.items():
        if not (SAMPLE_DIRECTORY / name).exists():
            write_sample(temporary_path := SAMPLE_DIRECTORY / f".{name}.tmp")
            temporary_path.replace(SAMPLE_DIRECTORY / name)
    print(f"The sample inputs are in {SAMPLE_DIRECTORY}")


if __name__ == "__main__":
    main()
