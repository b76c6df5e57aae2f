"""Business logs: reading them, storing them, and linking them to threads."""
