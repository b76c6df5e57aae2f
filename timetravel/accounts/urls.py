"""The routes for signing in, people and tokens."""

from django.urls import URLPattern, path

from .views import people, sign_in

urlpatterns = [
    path("people/", people.people_list, name="people"),
    path("people/<int:key>/", people.person_page, name="person"),
    path("people/locks/<int:key>/lift/", people.lift_lock, name="lock-lift"),
    path("tokens/", people.token_list, name="tokens"),
    path("tokens/<int:key>/revoke/", people.revoke, name="token-revoke"),
    path("sso/", sign_in.sso_start, name="sso"),
    path("sso/callback/", sign_in.sso_finish, name="sso-callback"),
    path("account/", sign_in.account, name="account"),
    path("sign-in/", sign_in.sign_in, name="sign-in"),
    path("sign-in/<str:secret>/", sign_in.sign_in_link, name="sign-in-link"),
    path("sign-out/", sign_in.sign_out, name="sign-out"),
]

api_urlpatterns: list[URLPattern] = []
