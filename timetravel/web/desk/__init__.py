"""The review desk: its forms, its queue, and working as a team."""
