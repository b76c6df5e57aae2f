"""Reviews: the queue of paused runs, its policies, and deciding.

To support a new shape of question, as HumanInTheLoopMiddleware's and Agent Inbox's are, add a class
to `timetravel/formats/review_shapes.py`. It is there because the runner and the archive read
questions too. `timetravel/archive/open_reviews.py` opens and closes reviews as threads change.
"""
