"""The admin's pages for people, and the routes of everything about access."""

from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import path, reverse

from timetravel import conf
from timetravel.access import people, throttling, users
from timetravel.access.permissions import Permission, actor_for, may, may_somewhere
from timetravel.access.tokens import administered_source, administered_sources, managed_tokens
from timetravel.conf.signing_in import PERSON_ROLES
from timetravel.errors import Forbidden, Invalid, TimetravelError
from timetravel.models import Role, Source, Token

from . import single_sign_on, tokens
from .pages import Request, page, paged, show, status_of
from .roles import ABOUT
from .visitors import public_url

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
    found = paged(request, people.managed_users(actor, named))
    return show(
        request,
        "account/people",
        status_of(problem) if problem else 200,
        page=found,
        people=people.as_people(actor, found),
        named=named,
        roles=[(role, ABOUT[role]) for role in PERSON_ROLES],
        sources=administered_sources(actor),
        locks=throttling.locks()[:20] if may(actor, Permission.ADMINISTER) else [],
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
    user = people.change_roles(actor=actor, name=name, add=[(source, role)])
    if known or users.why_no_link(actor, user):
        had = "already had an account, and now has" if known else "has"
        messages.success(request, f"{name} {had} the role {role} on {source or 'all sources'}.")
        return redirect("timetravel:person", int(user.pk))
    return _show_person(request, user, link=_link(request, user))


@page(Permission.ADMINISTER, methods="GET POST")
def person_page(request: Request, key: int) -> HttpResponse:
    actor, form = request.actor, request.POST
    user = people.managed_users(actor).get(pk=key)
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
            people.change_roles(actor=actor, name=name, add=add, drop=drop)
            done = f"The roles of {name} are saved." if add or drop else "No role was changed."
        elif action in ("disable", "enable"):
            people.set_active(actor=actor, user=user, active=action == "enable")
            done = f"{name} is {action}d."
        else:
            raise Invalid("That is not something that this page can do.")
    except TimetravelError as error:
        return _show_person(request, user, status_of(error), problem=error)
    messages.success(request, done)
    if ended := people.ended_among(made):
        messages.warning(request, ended)
    now = actor_for(request.user)
    if not may_somewhere(now, Permission.ADMINISTER):
        return redirect("timetravel:account")
    if not people.managed_users(now).filter(pk=key).exists():
        return redirect("timetravel:people")
    return redirect("timetravel:person", key)


def _tokens_of(request: Request, user: Any) -> QuerySet[Token]:
    return people.tokens_made_by(user).filter(pk__in=managed_tokens(request.actor)).order_by("pk")


def _held(request: Request, values: set[str]) -> list[people.Held]:
    """A box's value is a source's key, which is empty for all sources, and a role."""
    sources: dict[str, Source | None] = {"": None}
    sources |= {str(source.pk): source for source in administered_sources(request.actor)}
    pairs = [value.partition(":")[::2] for value in sorted(values)]
    if any(key not in sources for key, _ in pairs):
        raise Forbidden("One of those sources is gone, or you are not an admin of it.")
    return [(sources[key], role) for key, role in pairs]


def _rows(request: Request, person: people.Person) -> list[dict[str, Any]]:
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
    (person,) = people.as_people(actor, [user])
    return show(
        request,
        "account/person",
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
    lifted = throttling.lift_locks(actor=request.actor, key=key)
    messages.success(request, "The lock is lifted." if lifted else "That lock had already ended.")
    return redirect("timetravel:people")


urlpatterns = [
    path("people/", people_list, name="people"),
    path("people/<int:key>/", person_page, name="person"),
    path("people/locks/<int:key>/lift/", lift_lock, name="lock-lift"),
    path("tokens/", tokens.token_list, name="tokens"),
    path("tokens/<int:key>/revoke/", tokens.revoke, name="token-revoke"),
    path("sso/", single_sign_on.start, name="sso"),
    path("sso/callback/", single_sign_on.finish, name="sso-callback"),
]
