"""The files that a job writes in addition to its images: report, manifest and tables."""

import dataclasses

from kmeans_dask.batch.ledger import Ledger
from kmeans_dask.batch.plan import JobPlan
from kmeans_dask.batch.reports.locations import (
    MANIFEST_SIGNATURE,
    REPORT_SIGNATURE,
    ReportPaths,
    choose_report_paths,
    has_signature,
)
from kmeans_dask.batch.reports.manifest import write_manifest
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.results.inventory import Inventory
from kmeans_dask.batch.tables.table_registry import TableRegistry
from kmeans_dask.errors import OutputError
from kmeans_dask.formatting import format_count
from kmeans_dask.io import storage

_TABLE_SIGNATURE = b",pixels,share,"


def find_report_paths(plan: JobPlan, *, reserve: bool = False) -> ReportPaths:
    """Return where the job writes its report and manifest. See `choose_report_paths`."""
    input_location = plan.inputs.locations[0]
    return choose_report_paths(plan.output, plan.report_directory, input_location, reserve=reserve)


def list_auxiliary_outputs(plan: JobPlan) -> list[str]:
    """Return the paths of the requested report, manifest and tables."""
    report_paths = find_report_paths(plan) if plan.settings.report else ()
    return [*report_paths, *plan.get_table_paths().values()]


def enable_existing_outputs(plan: JobPlan) -> JobPlan:
    """Return `plan` with the options that keep its existing report and tables current."""
    settings = plan.settings
    if not storage.exists(f"{plan.output.state_directory}/state.json"):
        return plan
    if not settings.report:
        report, manifest = find_report_paths(plan)
        has_manifest = has_signature(manifest, MANIFEST_SIGNATURE)
        is_free = has_signature(report, REPORT_SIGNATURE) or not storage.exists(report)
        settings = settings.replace(report=has_manifest and is_free)
    if not settings.class_table and plan.command == "segment" and not settings.per_image:
        class_table = TableRegistry(plan.output).find_contained_table("class_table")
        settings = settings.replace(class_table=class_table)
    if not settings.image_table:
        image_table = TableRegistry(plan.output).find_contained_table("image_table")
        settings = settings.replace(image_table=image_table if plan.command != "fit" else None)
    resolved_settings = plan.resolved_settings._replace(settings=settings)
    return dataclasses.replace(plan, resolved_settings=resolved_settings)


def check_auxiliary_outputs(plan: JobPlan, ledger: Ledger) -> None:
    """Raise `OutputError` if an auxiliary output would be incomplete, or replace a foreign file."""
    settings = plan.settings
    for option in settings.table_paths:
        _check_table_statistics(plan, ledger, option)
    if settings.overwrite:
        return
    if settings.report:
        signatures = (REPORT_SIGNATURE, MANIFEST_SIGNATURE)
        for location, signature in zip(find_report_paths(plan), signatures, strict=True):
            if storage.exists(location) and not has_signature(location, signature):
                raise _make_conflict_error(location)
    for option, location in plan.get_table_paths().items():
        if not storage.exists(location):
            continue
        registry = TableRegistry(plan.output)
        # Version 1 has no registry, so its resumed jobs own any class table that they name.
        is_version_1 = (
            option == "class_table"
            and ledger.header.version_1_root_id
            and not registry.has_table(option)
        )
        if not has_signature(location, _TABLE_SIGNATURE) or not (
            is_version_1 or registry.owns_table(option, location)
        ):
            raise _make_conflict_error(location)


def write_auxiliary_outputs(plan: JobPlan, inventory: Inventory, summary: Summary) -> None:
    """Write the tables, the manifest and the report, if they are requested."""
    legend = plan.resolved_settings.legend
    for option, location in plan.get_table_paths().items():
        from kmeans_dask.batch.tables.writing import write_table

        registry = TableRegistry(plan.output)
        registry.record_table(option, location, is_written=False)
        write_table(
            option, location, inventory.iter_records, plan.settings, legend, summary.palette
        )
        registry.record_table(option, location, is_written=True)
    if plan.settings.report:
        _write_report_files(plan, inventory, summary)


def _write_report_files(plan: JobPlan, inventory: Inventory, summary: Summary) -> None:
    from kmeans_dask.batch.reports.html_report import write_report
    from kmeans_dask.core.labeling.class_colors import get_class_colors

    legend, palette = plan.resolved_settings.legend, summary.palette
    colors = get_class_colors(palette) if palette else None
    if legend and (palette or all(legend.colors)):
        colors = legend.resolve_colors(palette)
    paths = find_report_paths(plan, reserve=True)
    write_manifest(paths.manifest, inventory.iter_manifest_rows())
    write_report(
        paths.report,
        inventory.iter_records,
        command=plan.command,
        settings=plan.settings,
        colors=colors,
        class_names=legend.names if legend else (),
        seconds=summary.seconds,
        file_lists=summary.list_findings(),
        palette_digests=plan.resolved_settings.palette_digests,
    )


def _check_table_statistics(plan: JobPlan, ledger: Ledger, option: str) -> None:
    """Raise `OutputError` if the table of `option` would lack results that this run cannot redo."""
    former_keys = () if plan.is_file_output else ledger.iter_former_inputs()
    outputs = [
        record.output
        for record in ledger.iter_latest_records(former_keys)
        if record.output and not record.supports_table(option) and ledger.find_output(record.input)
        if not ledger.will_prune(record.input)
    ]
    if outputs:
        raise OutputError(
            f"`{option}` must cover all results, but {plan.output.path} has "
            f"{format_count(len(outputs), 'result')} without class statistics or an input in this "
            f"run, such as {outputs[0]}. Run the job on all its inputs, or move those results."
        )


def _make_conflict_error(location: str) -> OutputError:
    return OutputError(
        f"{location} exists, and either this job did not write it or it was modified since. "
        "Move it, or pass `overwrite=True` to replace it."
    )
