"""What every page shares: signing in, permissions, paging, and the frame around it."""

import datetime as dt
import uuid
from collections.abc import Callable
from functools import partial, wraps
from html import escape
from typing import Any
from urllib.parse import urlencode

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import ObjectDoesNotExist
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.http.response import HttpResponseBase
from django.template.context import make_context
from django.template.loader import get_template
from django.utils import timezone
from django.utils.http import content_disposition_header, url_has_allowed_host_and_scheme
from django.utils.safestring import SafeString
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from timetravel.accounts.permissions import (
    Permission,
    actor_for,
    may,
    may_somewhere,
    require_somewhere,
)
from timetravel.accounts.safeguards import PoliciesMissing, require_latest_policies
from timetravel.audit.events import Actor
from timetravel.audit.visits import OPEN_PAGE, VISIT, record_view
from timetravel.errors import Conflict, Forbidden, TimetravelError
from timetravel.formats.rows import Key
from timetravel.models import Thread
from timetravel.reviews.queries import waiting_count

View = Callable[..., HttpResponseBase]
PAGE_SIZE = 50
EXACT = "%Y-%m-%d %H:%M:%S %Z"


class Request(HttpRequest):
    """A request that has passed `page`."""

    actor: Actor


def is_fragment(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers and "HX-History-Restore-Request" not in request.headers


def posted(request: HttpRequest) -> QueryDict | None:
    """The data for a form that is bound only when it is sent."""
    return request.POST if request.method == "POST" else None


def attachment(name: str) -> dict[str, str]:
    """The headers that make a reply a download."""
    return {"Content-Disposition": str(content_disposition_header(True, name))}


def is_local(target: str) -> bool:
    """Whether an address that a request names is safe to redirect to."""
    return target.startswith("/") and url_has_allowed_host_and_scheme(target, allowed_hosts=None)


def page(
    needs: Permission | None = Permission.VIEW, methods: str = "GET"
) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @never_cache
        @require_http_methods(methods.replace("GET", "GET HEAD").split())
        @csrf_protect
        @wraps(view)
        def guarded(request: Request, **arguments: Any) -> HttpResponseBase:
            if not request.user.is_authenticated:
                # A poll must not swap the sign-in form into the page, or leave it while one types.
                if is_fragment(request):
                    return HttpResponse(status=204, headers={"HX-Trigger": "signed-out"})
                return redirect_to_login(request.get_full_path())
            request.actor = actor_for(request.user)
            try:
                require_latest_policies()
                if needs:
                    require_somewhere(request.actor, needs)
                return view(request, **arguments)
            except ObjectDoesNotExist:
                raise Http404 from None
            except TimetravelError as error:
                title = "Not allowed" if isinstance(error, Forbidden) else "That did not work"
                return show_problem(request, title, str(error), status_of(error))

        return guarded

    return decorate


def status_of(error: TimetravelError) -> int:
    if isinstance(error, PoliciesMissing):
        return 503
    return 403 if isinstance(error, Forbidden) else 409 if isinstance(error, Conflict) else 400


def _allowed(check: Callable[[Permission], bool]) -> dict[str, bool]:
    return {wanted.name.lower(): check(wanted) for wanted in Permission}


def show(request: HttpRequest, template: str, status: int = 200, **context: Any) -> HttpResponse:
    """Render a page. With a `thread`, it is a view of it, whose source decides masks and `may`.

    The navigation marks its `section`, which by default is the template's top folder.
    """
    context.setdefault("section", template.partition("/")[0])
    context["submission"] = uuid.uuid4().hex  # sent with a form, it tells a double click
    if actor := getattr(request, "actor", None):
        context |= {
            "actor": actor,
            "anywhere": _allowed(lambda wanted: may_somewhere(actor, wanted)),
            "everywhere": _allowed(lambda wanted: may(actor, wanted)),
        }
        context.setdefault("waiting_count", partial(waiting_count, actor))
        context["may"] = context["anywhere"]
        if isinstance(thread := context.get("thread"), Thread):
            context["may"] = _allowed(lambda wanted: may(actor, wanted, thread.source))
            visit = OPEN_PAGE if is_fragment(request) else VISIT
            record_view(actor=actor, thread=thread, via="page", visit=visit)
    html = _render(f"timetravel/{template}.html", context, request)
    # Stored text may hold half a surrogate pair, which must not cost the whole page.
    return HttpResponse(html.encode(errors="backslashreplace"), status=status)


def _render(name: str, values: dict[str, Any], request: HttpRequest) -> str:
    template: Any = get_template(name)
    context = make_context(values, request)
    try:
        return str(template.template.render(context))
    finally:
        # A context refers to itself. Left to the collector, it would keep a whole state in memory.
        context.dicts.clear()


def show_problem(request: HttpRequest, title: str, message: str, status: int) -> HttpResponse:
    return show(request, "problem", status, title=title, message=message)


def page_number(request: HttpRequest) -> int:
    text = request.GET.get("page", "")
    return max(int(text[:9]), 1) if text.isdecimal() else 1


class _Pages(Paginator):  # type: ignore[type-arg]
    """A paginator whose `is_partial` says that there are more rows than were counted."""

    is_partial = False


def paged(request: HttpRequest, rows: QuerySet[Any], count_to: int | None = None) -> Page[Any]:
    """One page of rows. Counting stops at `count_to`, or just past the page that is asked for."""
    pages = _Pages(rows, PAGE_SIZE)
    if count_to is not None:
        enough = max(count_to, page_number(request) * PAGE_SIZE)
        vars(pages)["count"] = rows.order_by().values("pk")[: enough + 1].count()
        pages.is_partial = pages.count > enough
    return pages.get_page(request.GET.get("page"))


def step_url(key: Key, tab: str = "", base: Key | None = None, **params: object) -> str:
    query = {"checkpoint": key.checkpoint_id, "ns": key.ns, "tab": tab, **params}
    query |= {"base": base.checkpoint_id, "base_ns": base.ns} if base else {}
    given = {name: value for name, value in query.items() if value not in ("", None)}
    return "?" + urlencode(given, errors="replace")


def time_tag(time: dt.datetime, text: str = "", form: str = EXACT) -> SafeString:
    """Without a text, it shows the local time in this form."""
    local = timezone.localtime(time)
    exact, shown = escape(local.strftime(EXACT)), escape(text or local.strftime(form))
    return SafeString(f'<time datetime="{time.isoformat()}" title="{exact}">{shown}</time>')
