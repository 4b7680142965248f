"""On Python 3.10 and later, hydra 1.0 crashes while it shortens a traceback. Skip that step."""

import os

os.environ.setdefault("HYDRA_FULL_ERROR", "1")
