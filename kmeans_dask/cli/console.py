"""Terminal output: results on stdout; progress, log messages and errors on stderr."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import click

from kmeans_dask.errors import JobStopped, KMeansDaskError, is_out_of_memory
from kmeans_dask.formatting import escape_unprintable, format_duration
from kmeans_dask.redaction import redact
from kmeans_dask.settings import format_as_flags

# A job that ends within these delays prints no progress.
_BAR_DELAY_SECONDS = 0.5
_LINE_DELAY_SECONDS = 2.0
_LINE_INTERVAL_SECONDS = 30.0


def print_result(text: str) -> None:
    """Print `text` on stdout, with option names as flags."""
    _write_stdout(format_as_flags(text))


def print_json(fields: dict[str, Any]) -> None:
    """Print `fields` on stdout as JSON, with the option names in its notes as flags."""
    if "notes" in fields:
        fields = fields | {"notes": list(map(format_as_flags, fields["notes"]))}
    _write_stdout(json.dumps(fields))


def _write_stdout(text: str) -> None:
    try:
        click.echo(text)
    except BrokenPipeError:  # Click exits silently, as a command before `head` should.
        raise
    except OSError as error:
        # Python would flush the buffered text again at exit, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.ClickException(f"Cannot write to stdout: {error.strerror or error}.") from None


class Console(logging.Handler):
    """The writer of stderr. Progress is a bar on a terminal, and periodic lines elsewhere."""

    def __init__(self, quiet: bool = False, verbose: bool = False) -> None:
        super().__init__()
        self._quiet, self._verbose = quiet, verbose
        self._bar: Any = None
        self._stage_key, self._stage_start_time = ("", ""), 0.0
        self._initial_count = self._last_count = 0
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        delay = _BAR_DELAY_SECONDS if self._is_terminal else _LINE_DELAY_SECONDS
        self._next_update_time = time.monotonic() + delay

    def print_message(self, text: str) -> None:
        """Print `text` on stderr, without credentials and with option names as flags."""
        if self._bar is not None:
            self._bar.clear()
        if sys.stderr is None:  # stderr is closed, and `print` would fall back to stdout.
            return
        lines = map(escape_unprintable, format_as_flags(redact(text)).splitlines())
        with contextlib.suppress(OSError):  # A closed terminal must not end the job.
            print(*lines, sep="\n", file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.print_message(self.format(record))

    def report_progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        """Display that `done` of `total` units of `stage` are complete."""
        now = time.monotonic()
        if (stage, unit) != self._stage_key or done < self._last_count:
            self._stage_key, self._stage_start_time, self._initial_count = (stage, unit), now, done
            self._close_bar()
        self._last_count = done
        if self._quiet or now < self._next_update_time:
            return
        if self._is_terminal:
            self._update_bar(stage, done, total, unit)
            return
        self._next_update_time = now + _LINE_INTERVAL_SECONDS
        line = f"{stage}: {done:,} of {total:,} {unit}" if total else f"{stage}: {done:,} {unit}"
        if total and done > self._initial_count + 1:  # The first step includes start-up time.
            seconds_per_unit = (now - self._stage_start_time) / (done - self._initial_count)
            line += f", about {format_duration(seconds_per_unit * (total - done))} left"
        self.print_message(line)

    @contextlib.contextmanager
    def handle_errors(self) -> Iterator[None]:
        """Print the package's log, and turn an exception into a message and an exit status."""
        logger = logging.getLogger("kmeans_dask")
        logger.setLevel(
            logging.DEBUG if self._verbose else logging.WARNING if self._quiet else logging.INFO
        )
        logger.addHandler(self)
        logger.propagate = False
        signal.signal(signal.SIGTERM, _raise_termination)
        try:
            yield
        except KeyboardInterrupt as error:
            is_sigterm = isinstance(error, _TerminationInterrupt)
            self._exit_immediately(128 + (signal.SIGTERM if is_sigterm else signal.SIGINT))
        except JobStopped as error:
            self._exit_immediately(error.exit_status)
        except KMeansDaskError as error:
            self._exit_with_error(str(error), error.exit_status)
        except Exception as error:
            if is_out_of_memory(error):
                self._exit_with_error(
                    "Out of memory. Raise the limit of this process (ulimit -v), or reduce "
                    "--chunk-size or --workers.",
                    1,
                )
            hint = "" if self._verbose else " Pass --verbose for the traceback."
            self._exit_with_error(f"{type(error).__name__}: {str(error).rstrip('.')}.{hint}", 1)
        finally:
            self._close_bar()

    def _exit_with_error(self, message: str, exit_status: int) -> NoReturn:
        self._close_bar()
        traceback_text = traceback.format_exc() if self._verbose else ""
        self.print_message(f"{traceback_text}Error: {message}")
        sys.exit(exit_status)

    def _exit_immediately(self, exit_status: int) -> NoReturn:
        self._close_bar()
        self.print_message(str(JobStopped()))
        os._exit(exit_status)  # `sys.exit` would wait for the tasks in worker threads.

    def _update_bar(self, stage: str, done: int, total: int | None, unit: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=stage,
                total=total,
                initial=done,
                unit=f" {unit}",
                unit_scale=unit == "pixels",
                leave=False,
            )
        self._bar.update(done - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class _TerminationInterrupt(KeyboardInterrupt):
    """SIGTERM, such as a job scheduler sends at its time limit. It unwinds like Ctrl-C."""


def _raise_termination(signal_number: int, frame: object) -> NoReturn:
    raise _TerminationInterrupt
