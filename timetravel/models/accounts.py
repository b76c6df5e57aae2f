"""Roles, tokens, signing in, and the policies and masking rules that the archive remembers."""

from typing import Self

from django.conf import settings
from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText
from .sources import Source
from .threads import Thread


class Role(models.TextChoices):
    VIEWER = "viewer"
    REVIEWER = "reviewer"
    ENGINEER = "engineer"
    OPERATOR = "operator"
    AUDITOR = "auditor"
    ADMIN = "admin"
    AGENT = "agent"
    APPLICATION = "application"


class Grant(models.Model):
    """One role of one user."""

    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="timetravel_grants"
    )
    role = models.CharField(max_length=20, choices=Role)

    # Without a source, the role holds for every source and for the installation itself.
    source = models.ForeignKey(Source, models.CASCADE, null=True, related_name="+")
    # Given by a single sign-on rule, and so decided anew at each sign-in.
    from_provider = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["user", "role"],
                condition=models.Q(source=None),
                name="one_grant_per_role",
            ),
            models.UniqueConstraint(fields=["user", "role", "source"], name="one_grant_per_source"),
        ]


class TokenQuerySet(models.QuerySet["Token"]):
    def in_use(self) -> Self:
        """Those that are neither revoked nor expired."""
        return self.filter(revoked_at=None).exclude(expires_at__lte=timezone.now())


class Token(models.Model):
    """An API token. Only its SHA-256 is kept."""

    name = models.CharField(max_length=100)
    role = models.CharField(max_length=20, choices=Role)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    revoked_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)
    created_by = models.CharField(max_length=40, default="shell")  # an actor's key
    created_by_name = models.TextField(default="command line")
    # Not inferred from having no scopes, or removing its one source would open all the others.
    everywhere = models.BooleanField(default=True)

    objects = TokenQuerySet.as_manager()

    @property
    def reach(self) -> str:
        """Its sources in words, or nothing if they were all removed."""
        return "all sources" if self.everywhere else ", ".join(s.name for s in self.scopes.all())

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"


class TokenScope(models.Model):
    """One source of a token. It is only a name until a source of that name exists."""

    token = models.ForeignKey(Token, models.CASCADE, related_name="scopes")
    name = models.CharField(max_length=100)
    source = models.ForeignKey(Source, models.CASCADE, null=True, related_name="+")

    class Meta:
        ordering = ["name"]


class SignInLink(models.Model):
    """A one-time link that signs a user in. It is deleted when it is used."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()
    # The key of the admin of some sources who issued it, which must never carry more roles.
    limited_to = models.CharField(max_length=40, default="")
    issued_by = models.CharField(max_length=40, default="shell")  # an actor's key


class Identity(models.Model):
    """Who a user is at an OpenID Connect provider."""

    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="timetravel_identity"
    )
    issuer = models.CharField(max_length=255)
    subject = models.CharField(max_length=255)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["issuer", "subject"], name="one_user_per_identity")
        ]


class SignInCount(models.Model):
    """Recent attempts to sign in that count against one limit."""

    key = models.CharField(max_length=64, unique=True)
    method = models.CharField(max_length=20)
    name = models.TextField(default="")  # only a real user's: anything else may be a password
    any_name = models.BooleanField(default=True)
    address = models.CharField(max_length=50, default="")
    count = models.PositiveIntegerField(default=0)
    locked = models.BooleanField(default=False)
    ends_at = models.DateTimeField(db_index=True)


class Submission(models.Model):
    """A form that was posted, so that a repeat of it acts no second time. See `submissions`."""

    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    # Encrypted. It is null while the form is being carried out, and empty after an erasure.
    reply = models.TextField(null=True)  # noqa: DJ001
    has_page = models.BooleanField(default=False)


class TrailQuota(models.Model):
    """How many entries of one kind strangers have caused in the current hour."""

    kind = models.CharField(max_length=40, unique=True)
    ends_at = models.DateTimeField(default=timezone.now)
    listed = models.PositiveIntegerField(default=0)
    left_out = models.PositiveIntegerField(default=0)


class Policies(models.Model):
    """One row: the policies of `timetravel.toml`, as the archive last accepted them."""

    tables = AnyJson()
    path = AnyText(default="")  # of the file, if there was one
    since = models.DateTimeField(default=timezone.now)
    served = models.BooleanField(default=False)  # False while only commands have used the archive


class MaskStamp(models.Model):
    """Says by which masking rules some of a thread's derived data was made.

    Processes that write to one archive can differ in their rules, so a thread can have several.
    A stamp with no thread is for the index of the log lines.
    """

    thread = models.ForeignKey(Thread, models.CASCADE, null=True, db_index=False)
    rules = models.BigIntegerField(db_index=True)  # a digest

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "rules"], name="one_stamp_each")]
