#!/usr/bin/env python3
"""Builds and tests the conda packages. See --help, and docs/maintaining.md."""

import sys

from tools.feedstock.command import main

if __name__ == "__main__":
    sys.exit(main())
