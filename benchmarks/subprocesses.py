"""Call a benchmark's function in a new interpreter, which may be of another Python version."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def call_in_subprocess(python: str, function: Callable[[], Any]) -> Any:
    """Return `function()` as computed by the interpreter `python`.

    multiprocessing would give the child this interpreter's `sys.path`, and so its libraries.
    """
    script = sys.modules["__main__"]
    script_name = getattr(script.__spec__, "name", None) or Path(script.__file__).stem
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "call.pickle")
        path.write_bytes(pickle.dumps(function))
        subprocess.run([python, __file__, script_name, path], check=True)
        return pickle.loads(path.read_bytes())


class _ScriptUnpickler(pickle.Unpickler):
    """Resolves names in the parent's `__main__` from the module named by `sys.argv[1]`."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            return getattr(importlib.import_module(sys.argv[1]), name)
        return super().find_class(module, name)


if __name__ == "__main__":
    call_path = Path(sys.argv[2])
    with call_path.open("rb") as file:
        call = _ScriptUnpickler(file).load()
    call_path.write_bytes(pickle.dumps(call()))
