"""Syncing a source with a progress bar."""

import sys
from typing import NoReturn

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from timetravel.archive.queries import source_counts
from timetravel.formats.wording import counted
from timetravel.models import Source
from timetravel.sources.sync import sync_source


def sync_with_progress(source: Source, *, full: bool = False) -> str:
    """Returns a line that says what the archive now holds."""
    bar: tqdm[NoReturn] | None = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and total:
            pace = 0.1 if sys.stderr.isatty() else 5
            bar = tqdm(desc=source.name, total=total, unit=" checkpoints", mininterval=pace)
        if bar is not None:
            bar.update(max(0, done - bar.n))

    try:
        with logging_redirect_tqdm():  # or a warning would continue the bar's line
            result = sync_source(source, progress=advance, full=full, helped=True)
    finally:
        if bar is not None:
            bar.close()
    counts = source_counts(source)
    line = (
        f"{source}: {counted(counts.threads, 'thread')}, "
        f"{counted(counts.checkpoints, 'checkpoint')} ({result.checkpoints:,} new)"
    )
    return line + (f", {counts.unreadable:,} unreadable" if counts.unreadable else "")
