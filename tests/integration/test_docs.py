"""The examples in the README, the docs and examples/ run as they are written."""

import re
import runpy
import shlex

import pytest
from documentation import extract_code_blocks, run_python
from paths import ROOT

import bigglm

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    demo_directory = tmp_path_factory.mktemp("docs")
    run_python(
        ROOT / "examples" / "make_data.py", "demo-data", "--rows", "100000", cwd=demo_directory
    )
    return demo_directory


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(page, demo_directory, monkeypatch, caplog):
    monkeypatch.chdir(demo_directory)
    # caplog restores the logger's level afterwards, since an example changes it.
    caplog.set_level("NOTSET", logger="bigglm")
    code_blocks = extract_code_blocks(page, "python")
    # The tutorial is one Python session. On other pages, each block must run on its own.
    if page.name == "tutorial.md":
        code_blocks = ["".join(code_blocks)]
    for number, code in enumerate(code_blocks):
        script = demo_directory / f"{page.stem}-{number}.py"
        script.write_text(code)
        runpy.run_path(str(script))
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    # Commands with a bucket or cluster URL are run by the S3 and cluster tests.
    for line in (line for line in lines if line.startswith("bigglm ") and "://" not in line):
        run_python("-m", *shlex.split(line), cwd=demo_directory)
    for target in re.findall(r"\]\((?!#)([^)#]+)[)#]", re.sub(r"`.*?`", "", page.read_text())):
        assert (page.parent / target).exists(), target


def test_api_reference_lists_all_public_names():
    text = (ROOT / "docs" / "reference" / "api.md").read_text()
    listed_names = set(re.findall(r"[~`]bigglm\.(\w+)(?:$|`)", text, re.MULTILINE))
    assert listed_names >= set(bigglm.__all__)


def test_cluster_example(demo_directory, cluster):
    output = run_python(
        ROOT / "examples" / "cluster.py",
        demo_directory / "demo-data",
        cluster.scheduler.address,
        cwd=demo_directory,
    )
    linear, _, spline = (float(line.split()[-1].replace(",", "")) for line in output.splitlines())
    assert spline < linear


def test_s3_example(demo_directory, s3):
    url = s3.upload(demo_directory / "demo-data", "demo-data")
    assert "region[north]" in run_python(ROOT / "examples" / "s3.py", url, cwd=demo_directory)
    assert s3.fs.exists(f"{url}scores/_SUCCESS")
