"""Going to the OpenID Connect provider, and coming back."""

import datetime as dt
from typing import Any

from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.crypto import constant_time_compare, salted_hmac
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from timetravel import conf
from timetravel.access import identities, oidc
from timetravel.access.throttling import Attempt, Throttled
from timetravel.conf.signing_in import OidcConfig
from timetravel.errors import Forbidden, TimetravelError

from .visitors import address_of, enter, public_url, sign_in_page

METHOD = "single sign-on"
_PURPOSE = "timetravel_sso"


def _config() -> OidcConfig:
    if not (config := conf.current().sign_in.oidc).issuer:
        raise Http404
    return config


def connect_proof(request: HttpRequest) -> str:
    """Stands in for a CSRF token: the content security policy lets no form lead to a provider."""
    key = request.session.session_key or ""
    return salted_hmac("timetravel.connect", key, algorithm="sha256").hexdigest()


def _refuse(request: HttpRequest, error: TimetravelError, target: str = "") -> HttpResponse:
    if request.user.is_authenticated:
        messages.error(request, str(error))
        return redirect("timetravel:account")
    return sign_in_page(request, 503 if isinstance(error, oidc.Unavailable) else 403, error, target)


@login_not_required
@never_cache
@require_GET
def start(request: HttpRequest) -> HttpResponse:
    config, proof = _config(), request.GET.get("connect", "")
    connects = request.user.is_authenticated and constant_time_compare(
        proof, connect_proof(request)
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
def finish(request: HttpRequest) -> HttpResponse:
    config, purpose = _config(), request.session.pop(_PURPOSE, {})
    target = purpose.get("next", "")
    try:
        attempt = Attempt(METHOD, address_of(request))
    except Throttled as error:
        return _refuse(request, error, target)
    try:
        claims = oidc.claims_from(config, request)
        if purpose.get("connect") and request.user.is_authenticated:
            identities.connect(config, claims, request.user)
            connected: Any = request.user
            auth.update_session_auth_hash(request, connected)
            messages.success(request, f"From now on, sign in with {config.label}.")
            target = reverse("timetravel:account")
        user, doubt = identities.admit(config, claims)
    except Forbidden as error:
        attempt.failed(str(error))
        return _refuse(request, error, target)
    except oidc.Unavailable as error:
        attempt.withdraw()
        return _refuse(request, error, target)
    attempt.succeeded()
    response = enter(request, user, METHOD, target)
    if doubt:
        messages.warning(request, f"You may be missing a role. {doubt}")
    # Roles are read at each sign-in, so this bounds how long a lost one lingers.
    request.session.set_expiry(dt.timedelta(seconds=config.session))
    return response
