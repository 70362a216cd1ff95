"""Progress reporting on stderr: a progress bar on a terminal, and log lines otherwise."""

import contextlib
import sys
import time
from collections.abc import Iterator

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from bigglm.core.control import ProgressCallback


@contextlib.contextmanager
def report_progress(progress: bool | ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield the callback that implements the setting `Control.progress`."""
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda stage, done_count, task_count: None
    elif sys.stderr.isatty():
        with _show_progress_bar() as report:
            yield report
    else:
        yield _LineReporter()


class _LineReporter:
    _PRINT_INTERVAL_SECONDS = 30

    def __init__(self) -> None:
        self._start_time = self._last_print_time = 0.0

    def __call__(self, stage: str, done_count: int, task_count: int) -> None:
        now = time.monotonic()
        if not done_count:
            self._start_time = self._last_print_time = now
        elif done_count == task_count or now - self._last_print_time > self._PRINT_INTERVAL_SECONDS:
            self._last_print_time = now
            print(
                f"{stage}: {done_count}/{task_count} tasks, {now - self._start_time:.2f} s",
                file=sys.stderr,
            )


@contextlib.contextmanager
def _show_progress_bar() -> Iterator[ProgressCallback]:
    columns = (SpinnerColumn(), *Progress.get_default_columns()[:3])
    stderr_console = Console(stderr=True)
    # All stages share one line, so that a long fit does not scroll. Stdout is reserved for results.
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=stderr_console,
        transient=True,
        redirect_stdout=False,
    ) as progress_bar:
        task = progress_bar.add_task("starting", total=None)

        def update_bar(stage: str, done_count: int, task_count: int) -> None:
            # The task never completes, so the timer and spinner keep running between stages.
            progress_bar.update(
                task, description=f"{stage:<8}", completed=done_count, total=task_count + 1e-9
            )

        yield update_bar
