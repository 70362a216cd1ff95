"""The version, whose local part is a hash of the source code.

Checkpoints and the workers' version check compare it, so it must change whenever the code does.
"""

import hashlib
from pathlib import Path

RELEASE = "0.2.0"


def compute_source_hash(directory: Path) -> str:
    """Return 12 hexadecimal digits that depend on the name and content of each module."""
    digest = hashlib.sha256()
    modules = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*.py")}
    for name in sorted(modules):
        # A checkout on Windows may have other line endings than the workers' copy.
        digest.update(b"%s\0%s\0" % (name.encode(), modules[name].read_bytes().replace(b"\r", b"")))
    return digest.hexdigest()[:12]


__version__ = f"{RELEASE}+{compute_source_hash(Path(__file__).parent)}"
