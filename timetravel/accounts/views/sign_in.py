"""Signing in by password, link or single sign-on, signing out, and one's own account page."""

import datetime as dt
import ipaddress
import os
import shlex
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.crypto import constant_time_compare, salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET, require_http_methods

from timetravel import conf
from timetravel.accounts import oidc
from timetravel.accounts.actions import Person
from timetravel.accounts.forms import SignInForm, password_form
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.throttle import SignInAttempt, Throttled
from timetravel.accounts.users import grants_of, owner_of_link, redeem_link, uses_provider
from timetravel.audit.events import Event
from timetravel.audit.log import record
from timetravel.conf import OidcConfig, proxies
from timetravel.errors import Conflict, Forbidden, TimetravelError
from timetravel.pages import Request, View, is_local, page, posted, show
from timetravel.submissions import KeptReply

_BY_LINK = "timetravel_by_link"
_SSO = "single sign-on"
_PURPOSE = "timetravel_sso"
_NO_MATCH = "That name and password do not match."
_ENTERED = "Timetravel-Entered"
_DOUBLE_CLICK = dt.timedelta(seconds=30)


def _entering_once(view: Callable[..., HttpResponse]) -> View:
    """Let a double click sign in once. A browser drops the first reply, and the session in it."""

    @wraps(view)
    def guarded(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        act = partial(view, request, **arguments)
        browser = request.META.get("CSRF_COOKIE", "")  # which signing in replaces
        kept = KeptReply.of_post(request, browser, _DOUBLE_CLICK)
        try:
            response = kept.once(request, act, lambda reply: _ENTERED in reply) if kept else act()
        except Conflict as error:
            return _sign_in_page(request, 409, error)
        key = response.get(_ENTERED)
        del response[_ENTERED]
        if key and key != str(request.user.pk):
            user = auth.get_user_model()._default_manager.filter(pk=key).first()
            if user and user.is_active:
                _start_session(request, user, by_link="secret" in arguments)
        return response

    return guarded


@login_not_required
@never_cache
@csrf_protect
@sensitive_post_parameters()
@_entering_once
def sign_in(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return _sign_in_page(request)
    form = SignInForm(request, request.POST)
    try:  # as the form reads it, so that every spelling of a name shares one limit
        name = form.fields["username"].clean(form["username"].data)
    except ValidationError:
        return _sign_in_page(request, problem=_NO_MATCH)
    try:
        attempt = SignInAttempt("password", address_of(request), name)
    except Throttled as error:
        return _sign_in_page(request, problem=error)
    if not form.is_valid():
        attempt.failed()
        return _sign_in_page(request, problem=_NO_MATCH)
    if uses_provider(form.get_user()):
        attempt.failed("The account uses single sign-on.")
        label = conf.current().sign_in.oidc.label
        return _sign_in_page(request, 403, f"This account signs in with {label}.")
    attempt.succeeded()
    return _enter(request, form.get_user(), "password", request.GET.get("next", ""))


@login_not_required
@never_cache
@csrf_protect
@require_http_methods(["GET", "HEAD", "POST"])
@_entering_once
def sign_in_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Show a button that spends the link. Chat apps and mail scanners fetch whatever is sent."""
    try:
        attempt = SignInAttempt("link", address_of(request))
    except Throttled as error:
        return _sign_in_page(request, problem=error)
    if request.method != "POST":
        if user := owner_of_link(secret):
            attempt.withdraw()
            replaces = "" if request.user == user else request.user.get_username()
            return show(request, "accounts/link", name=user.get_username(), replaces=replaces)
    elif user := redeem_link(secret):
        attempt.succeeded()
        return _enter(request, user, "link", request.GET.get("next", ""))
    attempt.failed()
    if request.user.is_authenticated:
        return redirect("timetravel:threads")
    return _sign_in_page(request, 403, "That link was already used, or has expired.")


@page(needs=None, methods="POST")
def sign_out(request: Request) -> HttpResponse:
    auth.logout(request)
    record(Event.SIGNED_OUT, actor=request.actor)
    return redirect("timetravel:threads")


@sensitive_post_parameters()
@page(needs=None, methods="GET POST")
def account(request: Request) -> HttpResponse:
    """The account page. Whoever came by a link is not asked for the old password."""
    user: Any = request.user
    oidc = conf.current().sign_in.oidc
    asks_old = user.has_usable_password() and not request.session.get(_BY_LINK)
    form = password_form(user, posted(request), asks_old=asks_old)
    if asks_old and form.is_bound:
        attempt = SignInAttempt("password", address_of(request), request.actor.name)
        if "old_password" in form.errors:
            attempt.failed("The old password was wrong.")
        else:
            attempt.succeeded()
    if uses_provider(user) or not form.is_valid():
        return show(
            request,
            "accounts/account",
            400 if form.errors else 200,
            form=None if uses_provider(user) else form,
            person=Person(user, grants_of(user)),
            provider=oidc.issuer and oidc.label,
            proof=_connect_proof(request),
        )
    auth.update_session_auth_hash(request, form.save())
    request.session[_BY_LINK] = False
    details = {"user": request.actor.name, "password": "changed"}
    record(Event.USER_CHANGED, actor=request.actor, details=details)
    messages.success(request, "Your password is set.")
    return redirect("timetravel:account")


@login_not_required
@never_cache
@require_GET
def sso_start(request: HttpRequest) -> HttpResponse:
    config, proof = _oidc_config(), request.GET.get("connect", "")
    connects = request.user.is_authenticated and constant_time_compare(
        proof, _connect_proof(request)
    )
    callback = public_url(request, reverse("timetravel:sso-callback"))
    try:
        response = oidc.send_to_provider(config, request, callback)
    except TimetravelError as error:
        return _refuse(request, error)
    request.session[_PURPOSE] = {"connect": connects, "next": request.GET.get("next", "")[:2000]}
    return response


@login_not_required
@never_cache
@require_GET
def sso_finish(request: HttpRequest) -> HttpResponse:
    config, purpose = _oidc_config(), request.session.pop(_PURPOSE, {})
    target = purpose.get("next", "")
    try:
        attempt = SignInAttempt(_SSO, address_of(request))
    except Throttled as error:
        return _refuse(request, error, target)
    try:
        claims = oidc.claims_from(config, request)
        if purpose.get("connect") and request.user.is_authenticated:
            oidc.connect(config, claims, request.user)
            connected: Any = request.user
            auth.update_session_auth_hash(request, connected)
            messages.success(request, f"From now on, sign in with {config.label}.")
            target = reverse("timetravel:account")
        user, doubt = oidc.admit(config, claims)
    except Forbidden as error:
        attempt.failed(str(error))
        return _refuse(request, error, target)
    except oidc.Unavailable as error:
        attempt.withdraw()
        return _refuse(request, error, target)
    attempt.succeeded()
    response = _enter(request, user, _SSO, target)
    if doubt:
        messages.warning(request, f"You may be missing a role. {doubt}")
    # Roles are read at each sign-in, so this bounds how long a lost one lingers.
    request.session.set_expiry(dt.timedelta(seconds=config.session))
    return response


def _oidc_config() -> OidcConfig:
    if not (config := conf.current().sign_in.oidc).issuer:
        raise Http404
    return config


def _connect_proof(request: HttpRequest) -> str:
    """A stand-in for a CSRF token, since the security policy lets no form lead to a provider."""
    key = request.session.session_key or ""
    return salted_hmac("timetravel.connect", key, algorithm="sha256").hexdigest()


def _refuse(request: HttpRequest, error: TimetravelError, target: str = "") -> HttpResponse:
    if request.user.is_authenticated:
        messages.error(request, str(error))
        return redirect("timetravel:account")
    status = 503 if isinstance(error, oidc.Unavailable) else 403
    return _sign_in_page(request, status, error, target)


def _relative_home() -> str:
    """The data folder that a command must be given, as the demo's. A whole path is not told."""
    home = os.environ.get("TIMETRAVEL_HOME", "")
    return shlex.quote(home) if home and not Path(home).expanduser().is_absolute() else ""


def _sign_in_page(
    request: HttpRequest, status: int = 200, problem: object = "", target: str = ""
) -> HttpResponse:
    oidc = conf.current().sign_in.oidc
    name = (SignInForm(request, request.POST)["username"].data or "")[:254]
    focus = "password" if name else "" if oidc.issuer else "username"
    response = show(
        request,
        "accounts/sign_in",
        429 if isinstance(problem, Throttled) else status,
        problem=str(problem),
        form=SignInForm(initial={"username": name}, focus=focus),
        target=target or request.GET.get("next", ""),
        home=_relative_home(),
        provider=oidc.issuer and oidc.label,
    )
    if isinstance(problem, Throttled):
        response["Retry-After"] = problem.seconds
    return response


def _enter(request: HttpRequest, user: Any, method: str, target: str = "") -> HttpResponse:
    _start_session(request, user, by_link=method == "link")
    details = {"method": method, "address": address_of(request)}
    record(Event.SIGNED_IN, actor=actor_for(user), details=details)
    response = redirect(target if is_local(target) else "timetravel:threads")
    if request.method == "POST":
        response[_ENTERED] = str(user.pk)
    return response


def _start_session(request: HttpRequest, user: Any, *, by_link: bool) -> None:
    auth.login(request, user, getattr(user, "backend", None) or _backend())
    request.session[_BY_LINK] = by_link


def _backend() -> str:
    """The first backend that can load a session's user. A project's first may only refuse."""
    paths = settings.AUTHENTICATION_BACKENDS
    return next(path for path in paths if hasattr(import_string(path), "get_user"))


def address_of(request: HttpRequest) -> str:
    """The caller's address. Each proxy appends to X-Forwarded-For; what is before may be forged."""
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
    """The address at which people reach a path. Behind a proxy, `base_url` gives it."""
    if base := conf.current().base_url.rstrip("/"):
        return f"{base}/{path.removeprefix(reverse('timetravel:home'))}"
    url = request.build_absolute_uri(path)
    return url.replace("http:", "https:", 1) if settings.SESSION_COOKIE_SECURE else url
