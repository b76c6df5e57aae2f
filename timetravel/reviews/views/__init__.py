"""The queue page, and the page of one review."""
