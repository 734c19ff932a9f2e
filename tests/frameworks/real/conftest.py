"""These tests need the real frameworks. `make -f frameworks.mk test-frameworks` installs them and sets the variable."""

import os

collect_ignore_glob = [] if "RAYTUNER_PARSERS_PYTHON" in os.environ else ["*"]
