"""The pages for regression suites and their reports."""
