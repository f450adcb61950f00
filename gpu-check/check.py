#!/usr/bin/env python3
"""Checks memwarden on this machine's GPU, and writes a report to attach to a bug."""

import sys

if __name__ == "__main__":
    # Before any import that an older Python could not parse.
    if sys.hexversion < 0x030A0000:
        sys.exit("check.py needs Python 3.10 or later")
    from gpucheck.main import main

    sys.exit(main())
