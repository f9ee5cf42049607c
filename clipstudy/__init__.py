"""The command behind the Makefile. The scripts that it runs never import it."""

import sys
from pathlib import Path

# Installed, the scripts lie within the package. In a clone they lie beside it.
PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent
sys.path.insert(0, str(SCRIPTS))
