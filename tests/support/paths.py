"""Directories of the repository that tests read."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
R_DIRECTORY = ROOT / "tests" / "reference" / "r"
RELEASED_MODEL_DIRECTORY = ROOT / "tests" / "persistence" / "released_models"
