"""The pages for signing in, and for managing people and tokens."""
