from django.conf import settings
from django.db import models
from django.utils import timezone

from .sources import Source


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
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="timetravel_grants"
    )
    role = models.CharField(max_length=20, choices=Role)

    # Without a source, the role holds for every source and for the installation itself.
    source = models.ForeignKey(Source, models.CASCADE, null=True, related_name="+")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["user", "role"],
                condition=models.Q(source=None),
                name="one_grant_per_role",
            ),
            models.UniqueConstraint(fields=["user", "role", "source"], name="one_grant_per_source"),
        ]


class Token(models.Model):
    """Only the SHA-256 of an API token is kept."""

    name = models.CharField(max_length=100)
    role = models.CharField(max_length=20, choices=Role)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    revoked_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)
    created_by = models.CharField(max_length=40, default="shell")  # an actor's key
    # Not inferred from having no scopes, or removing its one source would open all the others.
    everywhere = models.BooleanField(default=True)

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
    """Deleted when it is used."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()
