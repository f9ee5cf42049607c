"""What Make calls: it plans a study, and runs the numbered scripts in order. No script imports this package."""

from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent
