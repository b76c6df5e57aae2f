"""Reviews: the queue of paused runs, its policies, and deciding."""
