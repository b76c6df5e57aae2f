from pathlib import Path

CHECKOUT = Path(__file__).parents[2]

SECRET_KEY = "only for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "company.sqlite3",
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA journal_mode=WAL",
        },
    }
}
INSTALLED_APPS = [
    "tests.host.staff",
    "timetravel",
    *(
        f"django.contrib.{app}"
        for app in ("auth", "contenttypes", "sessions", "messages", "staticfiles")
    ),
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
AUTH_USER_MODEL = "staff.Employee"
LOGIN_URL = "/login/"
ROOT_URLCONF = "tests.host.urls"
STATIC_URL = "/assets/"
# A wheel has its templates and static files inside the app, and needs neither of these paths.
STATICFILES_DIRS = [CHECKOUT / "static"]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [CHECKOUT / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
LOGGING = {
    "version": 1,
    "handlers": {"e": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["e"]},
}
