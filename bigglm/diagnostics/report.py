"""Writing of the HTML report, which may overwrite only an earlier report."""

from typing import Any

from bigglm.core.control import Control
from bigglm.diagnostics.diagnose import diagnose_model
from bigglm.diagnostics.result import require_matplotlib
from bigglm.execution.dataset import Dataset
from bigglm.fitting.result import FitResult
from bigglm.io.overwrite_checks import require_extension, require_replaceable
from bigglm.io.storage import Location, write_atomically
lazy from bigglm.diagnostics.html import render_report

_REPORT_PREFIX = b'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="bigglm'


def write_report(
    result: FitResult,
    target: Location,
    title: str | None,
    unseen: str,
    data: Dataset,
    client: Any,
    control: Control,
) -> None:
    require_extension(target, "HTML", (".html", ".htm"))
    require_matplotlib()
    if not target.options:
        target = target.inherit_options(data.locations)
    require_replaceable(
        target,
        "a bigglm report",
        lambda content: content.startswith(_REPORT_PREFIX),
        data.locations,
    )
    diagnostics = diagnose_model(result, unseen, data, client, control)
    write_atomically(target, render_report(result, diagnostics, data, title).encode())
