"""Extract and run the examples in Markdown pages."""

import re
import subprocess
import sys


def run_python(*command, cwd):
    process = subprocess.run([sys.executable, *command], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
