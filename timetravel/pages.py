"""What every page shares: signing in, permissions, posted forms, paging, and the frame."""

import copy
import datetime as dt
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from html import escape
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from django.contrib import messages
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import ObjectDoesNotExist
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.http.response import HttpResponseBase
from django.middleware.csrf import get_token
from django.template.context import make_context
from django.template.loader import get_template
from django.urls import Resolver404, ResolverMatch, get_script_prefix, resolve, reverse
from django.utils import timezone
from django.utils.datastructures import MultiValueDict
from django.utils.encoding import escape_uri_path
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
from timetravel.submissions import SENT, KeptReply, acknowledge, owner_of, pseudonym_of

View = Callable[..., HttpResponseBase]
PAGE_SIZE = 50
EXACT = "%Y-%m-%d %H:%M:%S %Z"
_SHOWN_ONCE = "Timetravel-Shown-Once"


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
    needs: Permission | None = Permission.VIEW, methods: str = "GET", *, once: bool = True
) -> Callable[[View], View]:
    """Make a view a page: for people who are signed in and have the permission.

    A form that is posted to it acts once. `once=False` is for a POST that only reads, such as a
    preview or a download: it is carried out each time, and its reply is not kept.
    """

    def decorate(view: View) -> View:
        @never_cache
        @require_http_methods(["GET", "HEAD", *methods.split()])
        @csrf_protect
        @wraps(view)
        def guarded(request: Request, **arguments: Any) -> HttpResponseBase:
            if not request.user.is_authenticated:
                return _ask_to_sign_in(request)
            request.actor = actor_for(request.user)
            try:
                require_latest_policies()
                if needs:
                    require_somewhere(request.actor, needs)
                response = _answer(request, partial(view, request, **arguments), methods, once)
            except ObjectDoesNotExist:
                raise Http404 from None
            except TimetravelError as error:
                title = "Not allowed" if isinstance(error, Forbidden) else "That did not work"
                problem = str(error), status_of(error)
                response = show_in_form(request, *problem) or show_problem(request, title, *problem)
            return renewing_forms(request, response)

        vars(guarded).update(page_methods=methods.split(), acts_once=once)
        return guarded

    return decorate


def _ask_to_sign_in(request: HttpRequest) -> HttpResponse:
    # A poll must not swap the sign-in form into the page, or leave it while one types.
    if is_fragment(request):
        return HttpResponse(status=204, headers={"HX-Trigger": "signed-out"})
    if request.method != "POST":
        return redirect_to_login(request.get_full_path())
    messages.warning(request, "You were signed out, so nothing was sent. Sign in to go back.")
    return redirect_to_login(referring_page(request) or page_address(request))


def _answer(
    request: Request, view: Callable[[], HttpResponseBase], methods: str, once: bool
) -> HttpResponseBase:
    """Call the view, unless a kept reply or another address answers the request."""
    handle = _take_parameter(request, SENT)
    if request.method == "POST":
        response = _submit(request, view) if once else view()
        if response.status_code < 400 and (once or not is_fragment(request)):
            acknowledge(request, response)
        return response
    if handle:
        if kept := KeptReply(handle, owner_of(request.actor)).read(request):
            return kept
        messages.info(request, "That result is no longer kept. Nothing was sent again.")
    if handle or "GET" not in methods:
        return HttpResponseRedirect(page_address(request))
    return view()


def _submit(request: Request, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Carry a form out once. If its result is a page, redirect to where that can be got again."""
    if (kept := KeptReply.of_post(request, owner_of(request.actor))) is None:
        return view()
    response = kept.once(request, view, lambda reply: reply.status_code < 400)
    if response.status_code != 200 or is_fragment(request) or _SHOWN_ONCE in response:
        return response
    query = request.GET.copy()
    query[SENT] = kept.handle
    return HttpResponseRedirect(f"{escape_uri_path(request.path)}?{query.urlencode()}")


def shown_once(response: HttpResponse) -> HttpResponse:
    """Mark a form's result that holds a secret. It gets no address, so no reload shows it."""
    response[_SHOWN_ONCE] = "true"
    return response


def _take_parameter(request: HttpRequest, name: str) -> str:
    """Remove a parameter from the address, so that the page's own links do not repeat it."""
    if name not in request.GET:
        return ""
    rest = request.GET.copy()
    value = rest.pop(name)[-1]
    _set_query(request, rest.urlencode())
    return value


def _set_query(request: HttpRequest, query: str) -> None:
    request.GET, request.META = QueryDict(query), request.META | {"QUERY_STRING": query}


def _page_at(path: str) -> ResolverMatch | None:
    """The route of a path, if that is a page which can be got."""
    with suppress(Resolver404):
        match = resolve("/" + path.removeprefix(get_script_prefix()))
        if "GET" in getattr(match.func, "page_methods", ()):
            return match
    return None


def referring_page(request: HttpRequest) -> str:
    """The address of the dashboard's page from which the request came, if the browser says so."""
    with suppress(ValueError):
        url = urlsplit(request.headers.get("Referer", ""))
        address = f"{url.path}?{url.query}" if url.query else url.path
        if url.netloc == request.get_host() and is_local(address):
            return address if address.startswith(reverse("timetravel:home")) else ""
    return ""


def page_address(request: HttpRequest) -> str:
    """Where the request's page can be got. For a route that only takes POST, the one above."""
    path, query = request.path, request.GET.urlencode()
    methods = getattr(request.resolver_match and request.resolver_match.func, "page_methods", None)
    while methods and path.strip("/") and not _page_at(path):
        path = path.rstrip("/").rpartition("/")[0] + "/"
    return escape_uri_path(path) + (f"?{query}" if query else "")


def reload_address(request: HttpRequest) -> str:
    """What the script puts in the address bar after a POST, so that a reload or Back is a GET."""
    came_from = referring_page(request)
    same = unquote(came_from.partition("?")[0]) == request.path
    return came_from if same else page_address(request)


def show_in_form(request: HttpRequest, message: str, status: int) -> HttpResponseBase | None:
    """Show the page from which a form was posted, with this error. None if that cannot be done.

    The script moves the error into the form, and puts the draft back.
    """
    address = referring_page(request)
    path, _, query = address.partition("?")
    if request.method != "POST" or is_fragment(request) or not address:
        return None
    if SENT in QueryDict(query) or (match := _page_at(unquote(path))) is None:
        return None
    again = copy.copy(request)
    again.method, again.path, again.resolver_match = "GET", unquote(path), match
    again.path_info = "/" + again.path.removeprefix(get_script_prefix())
    again.POST = QueryDict()
    _set_query(again, query)
    refusal = {"message": message, "action": request.path, "address": address}
    vars(again).update(refusal=refusal, _files=MultiValueDict())
    with suppress(Http404):
        if (response := match.func(again, **match.kwargs)).status_code == 200:
            response.status_code = status
            return response  # type: ignore[no-any-return]
    return None


def renewing_forms(request: Request, response: HttpResponseBase) -> HttpResponseBase:
    """Give an open page a current CSRF token. Signing in again in another tab ends its own."""
    if is_fragment(request):
        response["Timetravel-Person"] = pseudonym_of(request.actor)
        response["Timetravel-Token"] = get_token(request)
    return response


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
    if refusal := getattr(request, "refusal", None):
        context |= {"refusal": refusal, "reload_address": refusal["address"]}
    elif request.method == "POST" and not context.get("reload_address"):
        context["reload_address"] = reload_address(request)
    if actor := getattr(request, "actor", None):
        context |= {
            "actor": actor,
            "pseudonym": pseudonym_of(actor),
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
