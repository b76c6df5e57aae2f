from django.urls import URLPattern, path

from .views import people as people_views
from .views import sign_in as sign_in_views

urlpatterns = [
    path("people/", people_views.people_list, name="people"),
    path("people/<int:key>/", people_views.person_page, name="person"),
    path("people/locks/<int:key>/lift/", people_views.lift_lock, name="lock-lift"),
    path("tokens/", people_views.token_list, name="tokens"),
    path("tokens/<int:key>/revoke/", people_views.revoke, name="token-revoke"),
    path("sso/", sign_in_views.start, name="sso"),
    path("sso/callback/", sign_in_views.finish, name="sso-callback"),
    path("account/", sign_in_views.account, name="account"),
    path("sign-in/", sign_in_views.sign_in, name="sign-in"),
    path("sign-in/<str:secret>/", sign_in_views.sign_in_link, name="sign-in-link"),
    path("sign-out/", sign_in_views.sign_out, name="sign-out"),
]

api_urlpatterns: list[URLPattern] = []
