"""Ed25519 signatures on JSON objects. Checking one takes only the public key."""

from collections.abc import Collection
from pathlib import Path

from Crypto.PublicKey import ECC
from Crypto.Signature import eddsa
from django.utils import timezone
from django.utils.crypto import salted_hmac

from timetravel import conf
from timetravel.errors import Invalid

from .lines import Line, canonical

SIGNATURE_FIELDS = ("at", "key", "signature")


def _private_key() -> ECC.EccKey:
    """Never cache it: a key that lives until exit outlives its C library, and Python crashes."""
    if not (name := conf.current().audit.signing_key):
        seed = salted_hmac("timetravel.audit", "sign", algorithm="sha256").digest()
        return eddsa.import_private_key(seed)
    path = conf.config_path().parent / Path(name).expanduser()
    try:
        key = ECC.import_key(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise Invalid(f"audit.signing_key: {path} cannot be read: {error.strerror}.") from None
    except (ValueError, IndexError, TypeError):
        key = None
    if key is None or key.curve != "Ed25519" or not key.has_private():
        raise Invalid(f"audit.signing_key: {path} is not an Ed25519 private key in PEM form.")
    return key


def public_key() -> str:
    """This installation's, as 64 hexadecimal digits."""
    return _private_key().public_key().export_key(format="raw").hex()


def read_key(text: str) -> str:
    """A public key as a person gave it."""
    try:
        key = bytes.fromhex(text)
        if len(key) == 32 and eddsa.import_public_key(key):
            return key.hex()
    except ValueError:
        pass
    raise Invalid(
        "That is not a public key: `timetravel audit key` prints one, as 64 hexadecimal digits.",
        field="key",
    )


def signed(fields: Line) -> Line:
    body = fields | {"at": timezone.now().isoformat(timespec="microseconds"), "key": public_key()}
    return body | {"signature": eddsa.new(_private_key(), "rfc8032").sign(canonical(body)).hex()}


def check_signature(fields: Line, what: str, trusted: Collection[str] = ()) -> str:
    """The key that signed. With no trusted keys, it is for the caller to tell a person which."""
    if "signature" not in fields:
        raise Invalid(f"{what} is not signed.")
    body = {name: value for name, value in fields.items() if name != "signature"}
    try:
        key = read_key(fields["key"])
        verifier = eddsa.new(eddsa.import_public_key(bytes.fromhex(key)), "rfc8032")
        verifier.verify(canonical(body), bytes.fromhex(fields["signature"]))
    except (ValueError, TypeError, KeyError, Invalid):
        raise Invalid(f"{what} was altered: its signature does not match.") from None
    if trusted and key not in trusted:
        raise Invalid(f"{what} was signed with another key, {key}.")
    return key
