"""The last step of `attach` on plates, which updates the metadata that their fields share."""

from collections.abc import Iterable, Mapping, Sequence

from kmeans_dask.batch.state.paths import wrap_write_errors
from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.io import storage
from kmeans_dask.io.formats.zarr.writing.consolidated import update_enclosing_metadata


def consolidate_plate_labels(
    plates: Mapping[str, Sequence[str]], records: Iterable[InputRecord]
) -> None:
    """Record the outputs of `records` in any consolidated metadata of their wells and plates.

    If each task did this, tasks on other hosts would overwrite each other's entries.
    """
    outputs = {record.input: record.output for record in records}
    for plate, fields in plates.items():
        label_groups = filter(None, map(outputs.get, map(get_input_key, fields)))
        with wrap_write_errors(plate):
            update_enclosing_metadata(
                label_groups, 3 if storage.exists(f"{plate}/zarr.json") else 2
            )
