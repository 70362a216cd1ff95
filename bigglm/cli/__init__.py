"""The command line: entry point, and translation of errors to messages and exit codes."""

import io
import sys
import warnings
from collections.abc import Sequence

from bigglm.cli.streams import (
    StdoutClosedError,
    discard_unwritten_output,
    guard_streams,
    print_message,
)
from bigglm.errors import BigGLMError, BigGLMWarning

# 128 plus the signal number, as a shell reports it.
_SIGINT_EXIT_CODE, _SIGPIPE_EXIT_CODE = 130, 141


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # In a locale that is not UTF-8, a level's name must not prevent printing the summary.
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_code = run(sys.argv[1:])
    discard_unwritten_output()
    sys.exit(exit_code)


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    with guard_streams(), warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.simplefilter("default", BigGLMWarning)
        warnings.showwarning = lambda message, *args, **kwargs: print_message(f"warning: {message}")
        return _run_command(arguments)


def _run_command(arguments: Sequence[str]) -> int:
    from bigglm.cli.app import app

    try:
        exit_code = app(arguments or ["--help"], prog_name="bigglm", standalone_mode=False)
        sys.stdout.flush()
        return exit_code or 0
    except StdoutClosedError:
        return _SIGPIPE_EXIT_CODE
    except BigGLMWarning as warning:  # raised under PYTHONWARNINGS=error
        print_message(f"error: {warning}")
        return BigGLMError.exit_code
    except KeyboardInterrupt:
        return _SIGINT_EXIT_CODE
    except BigGLMError as error:
        print_message(f"error: {error}")
        return error.exit_code
    except Exception as error:
        # A parser error. Typer does not export its class, and would print it in a box.
        if not hasattr(error, "format_message"):
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "bigglm")
        print_message(f"error: {error.format_message()}\nSee '{command} --help'.")
        return 2
