"""Expansion of `**options` into named parameters, for `help` and `inspect.signature`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, get_args

from kmeans_dask.settings import OptionSpec, describe_settings

_OPTIONS_ENTRY = re.compile(r"^\*\*options\n(?:    .*\n)+", re.MULTILINE)
_MODULE_PREFIX = re.compile(r"\b(?:collections\.abc|kmeans_dask(?:\.[a-z_]+)*)\.")


def expand_options[F: Callable[..., Any]](function: F) -> F:
    """List the keywords of `**options: Unpack[...]` in the signature and docstring of `function`.

    The types come from the unpacked `TypedDict`, and the defaults and descriptions from `Settings`.
    """
    signature = inspect.signature(function)
    *parameters, options_parameter = signature.parameters.values()
    (keywords_class,) = get_args(options_parameter.annotation)
    annotations = keywords_class.__annotations__
    specs = [spec for spec in describe_settings() if spec.name in annotations]
    parameters += [
        inspect.Parameter(
            spec.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=spec.default,
            annotation=annotations[spec.name],
        )
        for spec in specs
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    if function.__doc__:  # None under `python -OO`.
        entries = "".join(_format_parameter_entry(spec, annotations[spec.name]) for spec in specs)
        function.__doc__ = _OPTIONS_ENTRY.sub(lambda _: entries, function.__doc__)
    return function


def format_annotation(annotation: object) -> str:
    """Return the source text of `annotation`, without module names."""
    return _MODULE_PREFIX.sub("", inspect.formatannotation(annotation))


def _format_parameter_entry(spec: OptionSpec, annotation: object) -> str:
    """Return the numpydoc entry of one option."""
    description = re.sub(r"  \[default: (.*)\]", r" None means \1.", spec.description)
    body = textwrap.indent(textwrap.fill(description, 96, break_on_hyphens=False), "    ")
    return f"{spec.name} : {format_annotation(annotation)}, default={spec.default!r}\n{body}\n"
