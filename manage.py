#!/usr/bin/env python
"""The same commands as the `timetravel` script."""

from timetravel.site.cli import main

if __name__ == "__main__":
    main()
