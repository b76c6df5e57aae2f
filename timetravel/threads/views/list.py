"""The list of threads, which is also where a search leads."""

import xxhash
from django.core.paginator import Page
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from timetravel.archive.queries import threads_with_id
from timetravel.archive.search_index import NOTE
from timetravel.formats.english import duration
from timetravel.formats.rows import Key
from timetravel.models import Tag, Thread
from timetravel.pages import (
    PAGE_SIZE,
    Request,
    is_fragment,
    page,
    page_number,
    paged,
    show,
    step_url,
)
from timetravel.threads.filters import ThreadPageFilter
from timetravel.threads.search import Hit
from timetravel.threads.story import Gist

_COUNTED = 10_000


@page()
def home(request: Request) -> HttpResponse:
    return redirect("timetravel:threads")


@page()
def thread_list(request: Request) -> HttpResponse:
    filters, q = ThreadPageFilter(request.GET, request.actor), request.GET.get("q", "")
    search, from_box = filters.search, request.GET.keys() == {"q"} and not is_fragment(request)
    if search and from_box and len(named := threads_with_id(q, request.actor)) == 1:
        return redirect(named[0])
    leading = filters.leading(page_number(request) * PAGE_SIZE + 1)
    found = filters.qs if leading is None else leading
    threads = paged(request, found.select_related("complaint"), _COUNTED if leading is None else 0)
    if request.headers.get("Timetravel-Seen") == (stamp := _stamp(threads)):
        return HttpResponse(status=204)
    hits = search.hits(list(threads)) if search else {}
    rows = [(t, Gist(t), hits.get(t.pk), _opening(t, hits.get(t.pk), q)) for t in threads]
    if search and from_box and len(rows) == 1:
        return redirect(rows[0][3])
    error = filters.form.cleaned_data.get("error")
    order = "-".join(str(thread.pk) for thread in threads)
    response = show(
        request,
        "threads/list",
        200 if filters.is_valid() else 400,
        q=q,
        filters=filters,
        filtered=filters.is_used,
        error=Tag.objects.filter(digest=error, thread__in=found).first() if error else None,
        reindexing=search and search.outdated,
        threads=threads,
        rows=rows,
        order=order,
        stamp=stamp,
        has_several_sources=len(filters.sources) > 1,
        sources=filters.sources,
    )
    # By this, the page tells whether an update would move its rows.
    response["Timetravel-Order"] = order
    return response


def _stamp(threads: Page[Thread]) -> str:
    """A value that changes whenever the rows would, so that a poll can be answered 204."""
    now, parts = timezone.now(), [repr(threads.paginator.count)]
    for thread in threads:
        age = duration((now - thread.updated_at).total_seconds(), rough=True)
        complained = (complaint := thread.complaint_or_none) and complaint.changed_at
        parts.append(f"{thread.pk} {thread.generation} {thread.status} {age} {complained}")
    return xxhash.xxh3_64_hexdigest(" ".join(parts).encode())


def _opening(thread: Thread, hit: Hit | None, q: str) -> str:
    """Where a row leads. A phrase is looked for again there, to list each place that has it."""
    if hit and hit.key is None and hit.place == NOTE:
        return thread.get_absolute_url() + step_url(Key("", ""), find=q.strip())
    if hit is None or hit.key is None:
        return thread.get_absolute_url()
    if not hit.phrase and str(thread.keys.get(hit.place)) == hit.excerpt[1]:
        return thread.get_absolute_url()  # a key of the thread as it stands, not of an earlier turn
    tab, phrase = "conversation" if hit.place == "messages" else "", q.strip() if hit.phrase else ""
    return thread.get_absolute_url() + step_url(hit.key, tab, find=phrase)
