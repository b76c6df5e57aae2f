"""What every way of signing in shares."""

import ipaddress
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.module_loading import import_string

from timetravel import conf
from timetravel.access.permissions import actor_for
from timetravel.access.throttling import Throttled
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.conf.signing_in import proxies

from .pages import is_local, show

BY_LINK = "timetravel_by_link"


def address_of(request: HttpRequest) -> str:
    """Each proxy appends its caller to X-Forwarded-For. Whatever stands before may be forged."""
    forwarded = request.headers.get("X-Forwarded-For", "").split(",")
    peer, hops = request.META.get("REMOTE_ADDR", ""), proxies()
    for text in (forwarded[-hops].strip() if 0 < hops <= len(forwarded) else "", peer):
        if text.startswith("[") or text.count(":") == 1:  # some proxies add the port
            text = text[1:].partition("]")[0] if text[0] == "[" else text.partition(":")[0]
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            continue
        if isinstance(address, ipaddress.IPv4Address):
            return str(address)
        # One subscriber has a whole /64 to choose from.
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return "unknown"


def public_url(request: HttpRequest, path: str) -> str:
    """A proxy may hide the address at which people reach the dashboard. `base_url` gives it."""
    if base := conf.current().base_url.rstrip("/"):
        return f"{base}/{path.removeprefix(reverse('timetravel:home'))}"
    url = request.build_absolute_uri(path)
    return url.replace("http:", "https:", 1) if settings.SESSION_COOKIE_SECURE else url


def _backend() -> str:
    """A project may list first a backend that only refuses, and cannot load a session's user."""
    paths = settings.AUTHENTICATION_BACKENDS
    return next(path for path in paths if hasattr(import_string(path), "get_user"))


def enter(request: HttpRequest, user: Any, method: str, target: str = "") -> HttpResponse:
    auth.login(request, user, getattr(user, "backend", None) or _backend())
    request.session[BY_LINK] = method == "link"
    details = {"method": method, "address": address_of(request)}
    record(Event.SIGNED_IN, actor=actor_for(user), details=details)
    return redirect(target if is_local(target) else "timetravel:threads")


def sign_in_page(
    request: HttpRequest, status: int = 200, problem: object = "", target: str = ""
) -> HttpResponse:
    oidc = conf.current().sign_in.oidc
    response = show(
        request,
        "account/sign_in",
        429 if isinstance(problem, Throttled) else status,
        problem=str(problem),
        name=request.POST.get("username", "")[:254],
        target=target or request.GET.get("next", ""),
        provider=oidc.issuer and oidc.label,
    )
    if isinstance(problem, Throttled):
        response["Retry-After"] = problem.seconds
    return response
