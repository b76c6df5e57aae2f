"""A Django project that mounts timetravel under a prefix, and has none of its settings."""

import sys

import django
from django.conf import settings

urlpatterns = []


class OnlyRefuses:
    """As a lock-out package's backend: listed first, and unable to load a user."""

    def authenticate(self, request, **credentials):
        return None


def set_up(database):
    settings.configure(
        SECRET_KEY="x",
        ALLOWED_HOSTS=["testserver"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        INSTALLED_APPS=[
            "timetravel",
            *(f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions", "messages")),
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.auth.middleware.LoginRequiredMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        AUTHENTICATION_BACKENDS=[
            "__main__.OnlyRefuses",
            "django.contrib.auth.backends.ModelBackend",
        ],
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        LOGIN_URL="timetravel:sign-in",
        ROOT_URLCONF="__main__",
        STATIC_URL="/static/",
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "DIRS": ["templates"],
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": ["django.template.context_processors.request"]},
            }
        ],
    )
    django.setup()


def check():
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client
    from django.urls import include, path

    from tests.accounts.people import client_of, person, secret_in

    urlpatterns.append(path("ops/", include("timetravel.urls")))
    call_command("migrate", verbosity=0, skip_checks=True)
    customer, root = User.objects.create_user("customer"), User.objects.create_superuser("root")
    admin, page = client_of(person("ada", "admin")), f"/ops/people/{customer.pk}/"
    assert "customer" not in admin.get("/ops/people/").text
    assert admin.post("/ops/people/", {"name": "customer", "role": "viewer"}).url == page
    for action in ("link", "disable"):
        assert admin.post(page, {"action": action}).status_code == 403

    visitor = Client()
    link = secret_in(client_of(root).post(page, {"action": "link"}))
    assert "<h1>customer</h1>" in visitor.post(link, follow=True).text
    guesses = [Client().post("/ops/sign-in/", {"username": "ada", "password": p}) for p in "abcdef"]
    assert [guess.status_code for guess in guesses] == [200] * 5 + [429]
    print("checked")


if __name__ == "__main__":
    set_up(sys.argv[1])
    check()
