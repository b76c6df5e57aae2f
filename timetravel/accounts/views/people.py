"""The admin's pages for people and tokens."""

import datetime as dt
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils import timezone

from timetravel import conf
from timetravel.accounts import actions, throttle, tokens, users
from timetravel.accounts.forms import NewPersonForm, PeopleFilter, PersonForm, TokenForm
from timetravel.accounts.permissions import ABOUT, Permission, actor_for, may, may_somewhere
from timetravel.conf import PERSON_ROLES
from timetravel.errors import Invalid
from timetravel.models import Token
from timetravel.pages import Request, page, paged, posted, show, shown_once

from .sign_in import public_url

_SOON = dt.timedelta(days=7)

_FRAME: dict[str, Any] = {"section": "admin", "tab": "people"}


@page(Permission.ADMINISTER, methods="GET POST")
def people_list(request: Request) -> HttpResponse:
    actor = request.actor
    form = NewPersonForm(actor, posted(request))
    if form.is_valid():
        with form.showing_refusals():
            return _add(request, **form.cleaned_data)
    filters = PeopleFilter(request.GET, actions.managed_users(actor))
    filters.form.auto_id = False  # both forms have a `name`
    found = paged(request, filters.qs)
    return show(
        request,
        "accounts/people",
        form.status,
        form=form,
        named=filters.form["name"],
        page=found,
        people=actions.as_people(actor, found),
        locks=throttle.locks()[:20] if may(actor, Permission.ADMINISTER) else [],
        provider=conf.current().sign_in.oidc,
        **_FRAME,
    )


def _add(request: Request, name: str, role: str, source: str | None) -> HttpResponse:
    actor, known = request.actor, users.find_user(name)
    where = tokens.administered_source(actor, source) if source else None
    if known and not known.is_active:
        raise Invalid(
            f"{name} has an account, which is disabled, so a role would not let them in. An admin "
            "of all sources can enable it on the person's page.",
            field="name",
        )
    user = actions.change_roles(actor=actor, name=name, add=[(where, role)])
    if known or users.why_no_link(actor, user):
        had = "already had an account, and now has" if known else "has"
        messages.success(request, f"{name} {had} the role {role} on {where or 'all sources'}.")
        return redirect("timetravel:person", int(user.pk))
    return _show_link(request, user, PersonForm(actor))


@page(Permission.ADMINISTER, methods="GET POST")
def person_page(request: Request, key: int) -> HttpResponse:
    user = actions.managed_users(request.actor).get(pk=key)
    form = PersonForm(request.actor, posted(request))
    if form.is_valid():
        with form.showing_refusals():
            if form.cleaned_data["action"] == "link":
                return _show_link(request, user, form)
            return _change(request, user, form)
    return _show_person(request, user, form)


def _change(request: Request, user: Any, form: PersonForm) -> HttpResponse:
    """Change roles or the account, and go to a page that the admin may still see."""
    action, name, made = form.cleaned_data["action"], user.get_username(), _tokens_of(request, user)
    if action == "roles":
        add, drop = form.changes()
        actions.change_roles(actor=request.actor, name=name, add=add, drop=drop)
        done = f"The roles of {name} are saved." if add or drop else "No role was changed."
    else:
        actions.set_active(actor=request.actor, user=user, active=action == "enable")
        done = f"{name} is {action}d."
    messages.success(request, done)
    if ended := actions.ended_among(made):
        messages.warning(request, ended)
    now = actor_for(request.user)
    if not may_somewhere(now, Permission.ADMINISTER):
        return redirect("timetravel:account")
    if not actions.managed_users(now).filter(pk=user.pk).exists():
        return redirect("timetravel:people")
    return redirect("timetravel:person", int(user.pk))


def _tokens_of(request: Request, user: Any) -> list[Token]:
    managed = tokens.managed_tokens(request.actor)
    return list(actions.tokens_made_by(user).filter(pk__in=managed).order_by("pk"))


def _show_person(request: Request, user: Any, form: PersonForm, link: str = "") -> HttpResponse:
    (person,) = actions.as_people(request.actor, [user])
    return show(
        request,
        "accounts/person",
        form.status,
        form=form,
        link=link,
        reload_address=reverse("timetravel:person", args=[user.pk]) if link else "",
        person=person,
        rows=form.rows(person),
        roles=[(role, ABOUT[role]) for role in PERSON_ROLES],
        has_provider_roles=any(grant.from_provider for grant in person.grants),
        why_no_link=users.why_no_link(request.actor, user),
        why_not_disable=users.why_not_the_account(request.actor, user),
        tokens=_tokens_of(request, user),
        **_FRAME,
    )


@page(Permission.ADMINISTER, methods="POST")
def lift_lock(request: Request, key: int) -> HttpResponse:
    lifted = throttle.lift_locks(actor=request.actor, key=key)
    messages.success(request, "The lock is lifted." if lifted else "That lock had already ended.")
    return redirect("timetravel:people")


def _show_link(request: Request, user: Any, form: PersonForm) -> HttpResponse:
    """Issue a sign-in link. Show it in the reply itself, so that no cookie or session holds it."""
    secret = users.issue_link(actor=request.actor, user=user)
    address = public_url(request, reverse("timetravel:sign-in-link", args=[secret]))
    link = f"{address}?next={reverse('timetravel:account')}"
    return shown_once(_show_person(request, user, form, link))


@page(Permission.ADMINISTER, methods="GET POST")
def token_list(request: Request) -> HttpResponse:
    """List and make tokens. A new one is in the reply itself, so no cookie or session holds it."""
    form, secret = TokenForm(request.actor, posted(request)), ""
    if form.is_valid():
        with form.showing_refusals():
            given = {name: form.cleaned_data[name] for name in ("name", "role", "sources")}
            expires_at = tokens.read_expiry(form.cleaned_data["expires"])
            secret = tokens.create_token(actor=request.actor, expires_at=expires_at, **given)
    everything = tokens.managed_tokens(request.actor).prefetch_related("scopes").order_by("-pk")
    active, shows_ended = everything.in_use(), "ended" in request.GET
    ended = everything.exclude(pk__in=active.values("pk"))
    found = paged(request, ended if shows_ended else active)
    response = show(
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
    return shown_once(response) if secret else response


@page(Permission.ADMINISTER, methods="POST")
def revoke(request: Request, key: int) -> HttpResponse:
    token = tokens.managed_tokens(request.actor).get(pk=key)
    if not token.revoked_at:
        tokens.revoke_tokens(actor=request.actor, key=key)
    messages.success(request, f"The token {token.name} is revoked.")
    return redirect("timetravel:tokens")
