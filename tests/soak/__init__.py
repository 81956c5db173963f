"""Checks that take too long for CI. The test suite runs the quick ones, and short forms of others."""

import search  # noqa: F401  (keeps Ray on loopback)
