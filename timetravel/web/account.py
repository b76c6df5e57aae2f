"""Signing in and out, and choosing a password."""

from typing import Any

from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm, SetPasswordForm
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods

from timetravel import conf
from timetravel.access.people import Person
from timetravel.access.throttling import Attempt, Throttled
from timetravel.access.users import grants_of, owner_of_link, redeem_link, uses_provider
from timetravel.audit.chain import record
from timetravel.audit.events import Event

from .pages import Request, page, show
from .single_sign_on import connect_proof
from .visitors import BY_LINK, address_of, enter, sign_in_page

_NO_MATCH = "That name and password do not match."


@login_not_required
@never_cache
@csrf_protect
@sensitive_post_parameters()
def sign_in(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return sign_in_page(request)
    form = AuthenticationForm(request, request.POST)
    try:  # as the form reads it, so that every spelling of a name shares one limit
        name = form.fields["username"].clean(request.POST.get("username"))
    except ValidationError:
        return sign_in_page(request, problem=_NO_MATCH)
    try:
        attempt = Attempt("password", address_of(request), name)
    except Throttled as error:
        return sign_in_page(request, problem=error)
    if not form.is_valid():
        attempt.failed()
        return sign_in_page(request, problem=_NO_MATCH)
    if uses_provider(form.get_user()):
        attempt.failed("The account uses single sign-on.")
        label = conf.current().sign_in.oidc.label
        return sign_in_page(request, 403, f"This account signs in with {label}.")
    attempt.succeeded()
    return enter(request, form.get_user(), "password", request.GET.get("next", ""))


@login_not_required
@never_cache
@csrf_protect
@require_http_methods(["GET", "HEAD", "POST"])
def sign_in_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Show a button that spends the link. Chat apps and mail scanners fetch whatever is sent."""
    try:
        attempt = Attempt("link", address_of(request))
    except Throttled as error:
        return sign_in_page(request, problem=error)
    if request.method != "POST":
        if user := owner_of_link(secret):
            attempt.withdraw()
            replaces = "" if request.user == user else request.user.get_username()
            return show(request, "account/link", name=user.get_username(), replaces=replaces)
    elif user := redeem_link(secret):
        attempt.succeeded()
        return enter(request, user, "link", request.GET.get("next", ""))
    attempt.failed()
    if request.user.is_authenticated:
        return redirect("timetravel:threads")
    return sign_in_page(request, 403, "That link was already used, or has expired.")


@page(needs=None, methods="POST")
def sign_out(request: Request) -> HttpResponse:
    auth.logout(request)
    record(Event.SIGNED_OUT, actor=request.actor)
    return redirect("timetravel:threads")


@sensitive_post_parameters()
@page(needs=None, methods="GET POST")
def account(request: Request) -> HttpResponse:
    """Whoever came by a link may have forgotten the old password, so it is not asked for."""
    user: Any = request.user
    oidc = conf.current().sign_in.oidc
    asks_old = user.has_usable_password() and not request.session.get(BY_LINK)
    kind = PasswordChangeForm if asks_old else SetPasswordForm
    form = kind(user, request.POST if request.method == "POST" else None)
    if asks_old and form.is_bound:
        attempt = Attempt("password", address_of(request), request.actor.name)
        if "old_password" in form.errors:
            attempt.failed("The old password was wrong.")
        else:
            attempt.succeeded()
    if uses_provider(user) or not form.is_valid():
        return show(
            request,
            "account/account",
            form=None if uses_provider(user) else form,
            person=Person(user, list(grants_of(user))),
            provider=oidc.issuer and oidc.label,
            proof=connect_proof(request),
        )
    auth.update_session_auth_hash(request, form.save())
    request.session[BY_LINK] = False
    details = {"user": request.actor.name, "password": "changed"}
    record(Event.USER_CHANGED, actor=request.actor, details=details)
    messages.success(request, "Your password is set.")
    return redirect("timetravel:account")
