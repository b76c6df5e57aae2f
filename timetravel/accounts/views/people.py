"""The admin's pages for people, and the routes of everything about access."""

import datetime as dt
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils import timezone

from timetravel import conf
from timetravel.accounts import actions, throttle, tokens, users
from timetravel.accounts.forms import TokenForm
from timetravel.accounts.permissions import ABOUT, Permission, actor_for, may, may_somewhere
from timetravel.accounts.tokens import administered_source, administered_sources, managed_tokens
from timetravel.conf import PERSON_ROLES
from timetravel.errors import Forbidden, Invalid, TimetravelError
from timetravel.models import Role, Source, Token
from timetravel.pages import Request, page, paged, show, status_of

from .sign_in import public_url

# MERGED: The admin's page for API tokens.

_SOON = dt.timedelta(days=7)


@page(Permission.ADMINISTER, methods="GET POST")
def token_list(request: Request) -> HttpResponse:
    """A new token is shown in the reply itself, so that it never rests in a cookie or a session."""
    form, secret = TokenForm(request.actor, request.POST or None), ""
    if form.is_valid():
        with form.showing_refusals():
            secret = tokens.create_token(
                actor=request.actor,
                name=form.cleaned_data["name"],
                role=form.cleaned_data["role"],
                sources=form.cleaned_data["sources"],
                expires_at=tokens.read_expiry(form.cleaned_data["expires"]),
            )
    everything = tokens.managed_tokens(request.actor).prefetch_related("scopes").order_by("-pk")
    active, shows_ended = tokens.in_use(everything), "ended" in request.GET
    ended = everything.exclude(pk__in=active.values("pk"))
    found = paged(request, ended if shows_ended else active)
    return show(
        request,
        "accounts/tokens",
        form.status,
        section="admin",
        tab="tokens",
        page=found,
        shows_ended=shows_ended,
        ended_count=ended.count(),
        soon=timezone.now() + _SOON,
        form=TokenForm(request.actor) if secret else form,
        secret=secret,
        new_name=form["name"].value(),
        api_url=public_url(request, f"{reverse('timetravel:home')}api/v1/"),
    )


@page(Permission.ADMINISTER, methods="POST")
def revoke(request: Request, key: int) -> HttpResponse:
    token = tokens.managed_tokens(request.actor).get(pk=key)
    if not token.revoked_at:
        tokens.revoke_tokens(actor=request.actor, key=key)
    messages.success(request, f"The token {token.name} is revoked.")
    return redirect("timetravel:tokens")


_FRAME: dict[str, Any] = {"section": "admin", "tab": "people"}


def _link(request: Request, user: Any) -> str:
    """It is shown in the reply itself, so that it never rests in a cookie or a session."""
    secret = users.issue_link(actor=request.actor, user=user)
    address = public_url(request, reverse("timetravel:sign-in-link", args=[secret]))
    return f"{address}?next={reverse('timetravel:account')}"


@page(Permission.ADMINISTER, methods="GET POST")
def people_list(request: Request) -> HttpResponse:
    actor, problem = request.actor, None
    if request.method == "POST":
        try:
            return _add(request)
        except TimetravelError as error:
            problem = error
    named = request.GET.get("name", "").replace("\0", "").strip()[:150]
    found = paged(request, actions.managed_users(actor, named))
    return show(
        request,
        "accounts/people",
        status_of(problem) if problem else 200,
        page=found,
        people=actions.as_people(actor, found),
        named=named,
        roles=[(role, ABOUT[role]) for role in PERSON_ROLES],
        sources=administered_sources(actor),
        locks=throttle.locks()[:20] if may(actor, Permission.ADMINISTER) else [],
        provider=conf.current().sign_in.oidc,
        problem=problem,
        typed=request.POST,
        **_FRAME,
    )


def _add(request: Request) -> HttpResponse:
    actor, form = request.actor, request.POST
    name, role, where = form.get("name", "").strip(), form.get("role", ""), form.get("source")
    if not name:
        raise Invalid("Type the name with which they will sign in.", field="name")
    source = administered_source(actor, where) if where else None
    known = users.find_user(name)
    if not known and (twin := users.find_user(name, "iexact")):
        raise Invalid(f"Somebody is named {twin.get_username()} already.", field="name")
    user = actions.change_roles(actor=actor, name=name, add=[(source, role)])
    if known or users.why_no_link(actor, user):
        had = "already had an account, and now has" if known else "has"
        messages.success(request, f"{name} {had} the role {role} on {source or 'all sources'}.")
        return redirect("timetravel:person", int(user.pk))
    return _show_person(request, user, link=_link(request, user))


@page(Permission.ADMINISTER, methods="GET POST")
def person_page(request: Request, key: int) -> HttpResponse:
    actor, form = request.actor, request.POST
    user = actions.managed_users(actor).get(pk=key)
    if request.method != "POST":
        return _show_person(request, user)
    action, name = form.get("action"), user.get_username()
    made = list(_tokens_of(request, user))
    try:
        if action == "link":
            return _show_person(request, user, link=_link(request, user))
        if action == "roles":
            was, ticked = set(form.getlist("was")), set(form.getlist("held"))
            add, drop = _held(request, ticked - was), _held(request, was - ticked)
            actions.change_roles(actor=actor, name=name, add=add, drop=drop)
            done = f"The roles of {name} are saved." if add or drop else "No role was changed."
        elif action in ("disable", "enable"):
            actions.set_active(actor=actor, user=user, active=action == "enable")
            done = f"{name} is {action}d."
        else:
            raise Invalid("That is not something that this page can do.")
    except TimetravelError as error:
        return _show_person(request, user, status_of(error), problem=error)
    messages.success(request, done)
    if ended := actions.ended_among(made):
        messages.warning(request, ended)
    now = actor_for(request.user)
    if not may_somewhere(now, Permission.ADMINISTER):
        return redirect("timetravel:account")
    if not actions.managed_users(now).filter(pk=key).exists():
        return redirect("timetravel:people")
    return redirect("timetravel:person", key)


def _tokens_of(request: Request, user: Any) -> QuerySet[Token]:
    return actions.tokens_made_by(user).filter(pk__in=managed_tokens(request.actor)).order_by("pk")


def _held(request: Request, values: set[str]) -> list[actions.SourceRoles]:
    """A box's value is a source's key, which is empty for all sources, and a role."""
    sources: dict[str, Source | None] = {"": None}
    sources |= {str(source.pk): source for source in administered_sources(request.actor)}
    pairs = [value.partition(":")[::2] for value in sorted(values)]
    if any(key not in sources for key, _ in pairs):
        raise Forbidden("One of those sources is gone, or you are not an admin of it.")
    return [(sources[key], role) for key, role in pairs]


def _rows(request: Request, person: actions.Person) -> list[dict[str, Any]]:
    """A box for each role on each source. After a refusal, the boxes stay as they were ticked."""
    held = {(grant.source, grant.role): grant for grant in person.grants}
    roles = [r for r in Role.values if r in PERSON_ROLES or any(r == role for _, role in held)]
    ticked = request.POST.getlist("held") if request.POST.get("action") == "roles" else None
    everywhere: list[Source | None] = [None] * may(request.actor, Permission.ADMINISTER)
    rows = []
    for source in [*everywhere, *administered_sources(request.actor)]:
        boxes = []
        for role in roles:
            grant, value = held.get((source, role)), f"{source.pk if source else ''}:{role}"
            fixed = bool(grant and grant.from_provider)
            on = bool(grant) if ticked is None or fixed else value in ticked
            boxes.append({"role": role, "value": value, "on": on, "was": grant, "fixed": fixed})
        rows.append({"source": source, "boxes": boxes})
    return rows


def _show_person(request: Request, user: Any, status: int = 200, **more: Any) -> HttpResponse:
    actor = request.actor
    (person,) = actions.as_people(actor, [user])
    return show(
        request,
        "accounts/person",
        status,
        person=person,
        rows=_rows(request, person),
        roles=[(role, ABOUT[role]) for role in PERSON_ROLES],
        has_provider_roles=any(grant.from_provider for grant in person.grants),
        why_no_link=users.why_no_link(actor, user),
        why_not_disable=users.why_not_the_account(actor, user),
        tokens=list(_tokens_of(request, user)),
        **_FRAME,
        **more,
    )


@page(Permission.ADMINISTER, methods="POST")
def lift_lock(request: Request, key: int) -> HttpResponse:
    lifted = throttle.lift_locks(actor=request.actor, key=key)
    messages.success(request, "The lock is lifted." if lifted else "That lock had already ended.")
    return redirect("timetravel:people")
