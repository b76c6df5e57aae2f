"""Replaying and forking in threads that exist only in the archive, and comparing them."""
