"""The version identifies the code."""

from pathlib import Path

import bigglm
from bigglm.version import RELEASE, compute_source_hash


def test_version_contains_the_source_hash():
    assert bigglm.__version__ == f"{RELEASE}+{compute_source_hash(Path(bigglm.__file__).parent)}"


def test_hash_depends_on_content_and_names_but_not_line_endings(tmp_path):
    module = tmp_path / "package" / "module.py"
    module.parent.mkdir()
    hashes = []
    for content in (b"x = 1\n", b"x = 1\r\n", b"x = 2\n"):
        module.write_bytes(content)
        hashes.append(compute_source_hash(tmp_path))
    module.rename(module.with_name("renamed.py"))
    hashes.append(compute_source_hash(tmp_path))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
