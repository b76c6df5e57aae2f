"""Thinning the archive, trimming stores, legal holds and erasure."""
