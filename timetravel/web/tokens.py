"""The admin's page for API tokens."""

import datetime as dt

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils import timezone

from timetravel.access import tokens
from timetravel.access.permissions import Permission
from timetravel.errors import Invalid, TimetravelError
from timetravel.models import Role

from .pages import Request, page, paged, show, status_of
from .roles import ABOUT
from .visitors import public_url

_LIFETIMES = {"7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year"}
_SOON = dt.timedelta(days=7)


def _create(request: Request) -> str:
    form = request.POST
    sources = [*form.getlist("sources"), *filter(None, [form.get("new_source", "").strip()])]
    # No ticks must not quietly mean the widest token.
    if bool(sources) == ("everywhere" in form):
        raise Invalid("Choose either all sources, or the ones that it needs.", field="sources")
    return tokens.create_token(
        actor=request.actor,
        name=form.get("name", "").strip(),
        role=form.get("role", ""),
        sources=sources,
        expires_at=tokens.read_expiry(form.get("expires", "")),
    )


@page(Permission.ADMINISTER, methods="GET POST")
def token_list(request: Request) -> HttpResponse:
    """A new token is shown in the reply itself, so that it never rests in a cookie or a session."""
    secret, problem = "", None
    if request.method == "POST":
        try:
            secret = _create(request)
        except TimetravelError as error:
            problem = error
    everything = tokens.managed_tokens(request.actor).prefetch_related("scopes").order_by("-pk")
    active, shows_ended = tokens.in_use(everything), "ended" in request.GET
    ended = everything.exclude(pk__in=active.values("pk"))
    found = paged(request, ended if shows_ended else active)
    return show(
        request,
        "account/tokens",
        status_of(problem) if problem else 200,
        section="admin",
        tab="tokens",
        page=found,
        shows_ended=shows_ended,
        ended_count=ended.count(),
        soon=timezone.now() + _SOON,
        roles=[(role, ABOUT[role]) for role in sorted(Role.values, key=_programs_first)],
        sources=tokens.administered_sources(request.actor),
        lifetimes=(_LIFETIMES | {"never": "Never"}).items(),
        secret=secret,
        new_name=request.POST.get("name"),
        api_url=public_url(request, f"{reverse('timetravel:home')}api/v1/"),
        problem=problem,
        typed=request.POST if problem else {"expires": "90d"},
        ticked=request.POST.getlist("sources") if problem else [],
    )


def _programs_first(role: str) -> bool:
    return role not in tokens.PROGRAM_ROLES


@page(Permission.ADMINISTER, methods="POST")
def revoke(request: Request, key: int) -> HttpResponse:
    token = tokens.managed_tokens(request.actor).get(pk=key)
    if not token.revoked_at:
        tokens.revoke_tokens(actor=request.actor, key=key)
    messages.success(request, f"The token {token.name} is revoked.")
    return redirect("timetravel:tokens")
