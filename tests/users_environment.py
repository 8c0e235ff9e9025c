"""The environment of a program that a test starts as a user would."""

import os

# conftest.py sets these for the tests' own process.
USERS_VARIABLES = {key: value for key, value in os.environ.items() if key not in ("HF_HUB_OFFLINE", "TRITON_INTERPRET")}
