"""Signing in and out, and choosing a password."""

from typing import Any

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm, SetPasswordForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET

from timetravel.access.permissions import actor_for
from timetravel.access.users import redeem_link
from timetravel.audit.chain import record
from timetravel.audit.events import Event

from .pages import Request, is_local, page, show

_BY_LINK = "timetravel_by_link"


def _enter(request: HttpRequest, user: Any, method: str) -> None:
    backend = getattr(user, "backend", settings.AUTHENTICATION_BACKENDS[0])
    auth.login(request, user, backend)
    request.session[_BY_LINK] = method == "link"
    record(Event.SIGNED_IN, actor=actor_for(user), details={"method": method})


@never_cache
@csrf_protect
@sensitive_post_parameters()
def sign_in(request: HttpRequest) -> HttpResponse:
    form = AuthenticationForm(request, request.POST if request.method == "POST" else None)
    if not form.is_valid():
        return show(request, "account/sign_in", form=form)
    _enter(request, form.get_user(), "password")
    target = request.GET.get("next", "")
    return redirect(target if is_local(target) else "timetravel:threads")


@never_cache
@require_GET
def sign_in_link(request: HttpRequest, secret: str) -> HttpResponse:
    if user := redeem_link(secret):
        _enter(request, user, "link")
    elif not request.user.is_authenticated:
        return show(request, "account/sign_in", 403, form=AuthenticationForm(), spent_link=True)
    return redirect("timetravel:threads")


@page(needs=None, methods="POST")
def sign_out(request: Request) -> HttpResponse:
    auth.logout(request)
    return redirect("timetravel:threads")


@sensitive_post_parameters()
@page(needs=None, methods="GET POST")
def account(request: Request) -> HttpResponse:
    """Whoever came by a link may have forgotten the old password, so it is not asked for."""
    user: Any = request.user
    asks_old = user.has_usable_password() and not request.session.get(_BY_LINK)
    kind = PasswordChangeForm if asks_old else SetPasswordForm
    form = kind(user, request.POST if request.method == "POST" else None)
    if not form.is_valid():
        return show(request, "account/account", form=form)
    auth.update_session_auth_hash(request, form.save())
    request.session[_BY_LINK] = False
    details = {"user": request.actor.name, "password": "changed"}
    record(Event.USER_CHANGED, actor=request.actor, details=details)
    messages.success(request, "Your password is set.")
    return redirect("timetravel:account")
