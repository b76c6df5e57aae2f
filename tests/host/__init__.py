"""A separate Django project: its own user model and sign-in, with timetravel under /ops/."""
