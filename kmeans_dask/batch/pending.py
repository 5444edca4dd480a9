"""Selection of the inputs that a run must process, with the checks that need the ledger."""

import contextlib
import functools

from kmeans_dask.batch.auxiliary_outputs import check_auxiliary_outputs
from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.output_paths import OutputPaths
from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.state.records import get_input_key, split_suffix
from kmeans_dask.batch.validation import check_output_conflicts
from kmeans_dask.errors import InputError, OutputError
from kmeans_dask.io import storage
from kmeans_dask.io.palettes.files import check_palette_output


def list_pending_indices(plan: JobPlan, ledger: Ledger, output_paths: OutputPaths) -> list[int]:
    """Return the indices of the inputs to process.

    Raise `OutputError` if an output would replace a file that the job does not own.
    """
    check_auxiliary_outputs(plan, ledger)
    inputs = plan.inputs
    if plan.writes_palette_file:
        return list(range(len(inputs))) if _is_fit_pending(plan, ledger, output_paths) else []
    # An input is processed again if a table needs statistics that its record lacks.
    tables = plan.settings.table_paths
    keys_without_statistics = {
        record.input
        for record in (ledger.iter_records() if tables else ())
        if record.status == "done" and not all(map(record.supports_table, tables))
    }
    indices = [
        index
        for index, file in enumerate(inputs)
        if not ledger.is_finished(file) or get_input_key(file.location) in keys_without_statistics
    ]
    if ledger.is_table_job:
        return indices
    pending_inputs = map(inputs.__getitem__, indices)
    is_output_path = functools.partial(_is_output_path, plan)
    check_output_conflicts(ledger, output_paths, pending_inputs, plan.settings, is_output_path)
    return indices


def _is_fit_pending(plan: JobPlan, ledger: Ledger, output_paths: OutputPaths) -> bool:
    """Return whether the `fit` command must write its palette file, after checking that it may."""
    inputs = plan.inputs
    _check_palette_format(plan)
    # The ledger records the palette file as the output of one of the inputs.
    owner = next((file for file in inputs if ledger.owns_output(file, plan.output.path)), inputs[0])
    is_same_job = any(ledger.get_input_state(location) for location in inputs.locations)
    if not (is_same_job and any(map(ledger.find_output, ledger.iter_former_inputs()))):
        check_output_conflicts(ledger, output_paths, [owner], plan.settings)
    _check_no_omitted_inputs(plan, ledger)
    done_count = sum(record.status == "done" for record in ledger.iter_records())
    fitted_count = sum(state.status == "done" for state in ledger.input_states.values())
    return not (done_count == fitted_count == len(inputs) and ledger.is_finished(owner))


def _is_output_path(plan: JobPlan, input_file: InputFile, path: str) -> bool:
    """Return whether the format chosen from the input's header gives its output this `path`."""
    from kmeans_dask.batch.image_processor import ImageProcessor

    processor = ImageProcessor(plan.command, plan.settings, is_file_output=False)
    stem, _ = split_suffix(path)
    try:
        pages = processor.reader.open_pages(plan.get_source(input_file))
        return processor.get_output_path(pages, stem) == path
    except InputError:
        return True


def _check_no_omitted_inputs(plan: JobPlan, ledger: Ledger) -> None:
    """Raise `OutputError` if the palette was fitted on more inputs, and so by a different job."""
    if plan.settings.overwrite or not storage.exists(plan.output.path):
        return
    for key in ledger.list_omitted_inputs():
        if ledger.input_states[key].status != "failed":
            raise OutputError(
                f"{plan.output.path} was fitted on other inputs too, such as {key}. "
                "Pass `overwrite=True` to replace it, or choose another output."
            )


def _check_palette_format(plan: JobPlan) -> None:
    """Check from the first input's header that a colour-list format can store the palette."""
    if not plan.output.path.lower().endswith(".json"):
        from kmeans_dask.engine.sources import SourceReader

        reader = SourceReader(plan.settings, plan.command)
        with contextlib.suppress(InputError):  # The fit reports an unreadable input.
            page = reader.open_pages(plan.sources[0])[0]
            check_palette_output(plan.output.path, reader.get_clustering_format(page))
