"""Running and judging the cases of a regression suite."""
