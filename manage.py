#!/usr/bin/env python
"""The same commands as the `timetravel` script."""

from timetravel.cli import main

if __name__ == "__main__":
    main()
