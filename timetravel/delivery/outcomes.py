from timetravel.models import Run, Thread


def publish_outcome(run: Run, thread: Thread) -> None:
    """Called in the transaction that ends a live run, with the thread's lock held."""
