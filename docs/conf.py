"""Sphinx configuration. `make docs` builds the site into build/docs, without network access."""

import html
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from bigglm.version import RELEASE

project = "bigglm"
release = RELEASE
html_title = f"bigglm {RELEASE}"
html_theme = "furo"
html_show_copyright = False
# Readers copy the quotes and double hyphens in help texts into a shell.
smartquotes = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]

# Generate GitHub's heading anchors, so that a link works in the repository and on the site.
myst_heading_anchors = 4

autosummary_context = {
    "result_class_names": ["Changes", "Dataset", "Diagnostics", "Model", "RatingTables", "Summary"]
}
# On a case-insensitive filesystem, this page would overwrite that of `bigglm.dataset`.
autosummary_filename_map = {"bigglm.Dataset": "bigglm.Dataset-class"}
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False


def insert_cli_reference(app, docname, source):
    """Append Typer's Markdown description of every command to reference/cli.md."""
    if docname != "reference/cli":
        return
    command = [sys.executable, "-m", "typer", "bigglm.cli.app", "utils", "docs", "--name", "bigglm"]
    markdown = subprocess.check_output(command, text=True, cwd=Path(app.confdir).parent)
    # A help text marks its preformatted example with a backspace character, as Click specifies.
    markdown = re.sub(
        r"\x08?\nExamples?:\n((?:  .*\n)+)",
        lambda match: f"```sh\n{html.unescape(textwrap.dedent(match[1]))}```\n",
        markdown,
    )
    source[0] += markdown[markdown.index("\n## ") :]


def format_parameter_references(app, object_type, name, documented_object, options, lines):
    """Format `parameter` as a literal, so that it does not link to an attribute of that name."""
    parameter_names = set(re.findall(r"^:param (\w+):", "\n".join(lines), re.MULTILINE))
    lines[:] = [
        re.sub(
            r"(?<!`)`(\w+)`(?!`)",
            lambda match: f"`{match[0]}`" if match[1] in parameter_names else match[0],
            line,
        )
        for line in lines
    ]


def skip_metadata_routing(app, object_type, name, documented_object, is_skipped, options):
    """Omit the `set_*_request` methods, whose docstrings link into scikit-learn's own site."""
    return True if re.fullmatch(r"set_\w+_request", name) else None


def setup(app):
    app.connect("autodoc-skip-member", skip_metadata_routing)
    app.connect("source-read", insert_cli_reference)
    # The default priority is 500; this handler needs the fields that Napoleon generates.
    app.connect("autodoc-process-docstring", format_parameter_references, priority=600)
