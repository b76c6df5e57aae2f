"""The `[sign_in]` table: throttling and single sign-on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SignInConfig:
    pass
