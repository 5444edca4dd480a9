"""The top-level command group."""

import click

from kmeans_dask._version import __version__
from kmeans_dask.cli.compare import compare
from kmeans_dask.cli.jobs import drive, fit, quantize, run, segment
from kmeans_dask.cli.status import status, stop
from kmeans_dask.cli.verify import verify


@click.group(
    commands=[quantize, segment, fit, compare, run, status, stop, verify, drive],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kmeans-dask")
def main() -> None:
    """k-means colour quantization and segmentation of very large or very many images.

    \b
    Examples:
      kmeans-dask quantize photo.jpg -o photo.png -k 16
      kmeans-dask segment scene.tif -o classes.tif -k 8
      kmeans-dask quantize scans/ -o quantized/ --cluster slurm.yaml --detach
      kmeans-dask status quantized/

    An INPUT is a file, a Zarr store, a directory, a glob, @list.txt or a URL. To resume an
    interrupted job, run the same command again. COMMAND --help lists the options of a command.

    Exit status: 0 success, 1 failure, 2 invalid usage, 3 some inputs or checks failed.
    """
