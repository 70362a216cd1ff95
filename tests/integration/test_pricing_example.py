"""examples/pricing.py runs, and its two premium models have similar hold-out Gini indices."""

import re
import runpy
import sys

from paths import ROOT

EXAMPLES = ROOT / "examples"


def test_pricing_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for script, *arguments in (
        ["make_data.py", "d", "--rows", "100000"],
        ["pricing.py", "d", "out"],
    ):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    product, tweedie = map(
        float, re.search(r"Gini +(\S+) +(\S+)", capsys.readouterr().out).groups()
    )
    assert product > 0.1 and abs(product - tweedie) < 0.02
    output_files = {path.name for path in (tmp_path / "out").iterdir()}
    assert output_files == {
        "frequency.html",
        "tweedie.html",
        "pricing-effects.png",
        "pricing-lift.png",
    }
