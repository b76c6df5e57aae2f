"""The forms of the review pages. Experiments and live actions share `widgets` and `builder`."""
