"""timetravel's own lossless copy of every source: the one writer, and queries."""
