"""Columns that hold any text and any JSON alike on SQLite and Postgres, in clear or encrypted."""

import json
import re
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

from django.db import models

from timetravel.errors import Conflict
from timetravel.formats.rows import Key

from .encryption import ENCRYPTED, decrypt, encrypt, why_locked

if TYPE_CHECKING:
    _Text = models.TextField[str, str]
    _Json = models.Field[Any, Any]
else:
    _Text = models.TextField
    _Json = models.Field

M = TypeVar("M", bound=models.Model)

# U+FFFF is no character, so real text is stored as it is.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")
_JSON = json.JSONEncoder(separators=(",", ":"))


def stored_text(text: str) -> str:
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def is_storable(texts: list[Any]) -> bool:
    """A quick test that all of these are text, and are stored as they are."""
    try:
        joined = "".join(texts)
    except TypeError:
        return False
    return joined.isascii() and "\x00" not in joined


class AnyText(_Text):
    """Text that may hold NUL or half a surrogate pair, which databases refuse."""

    def get_prep_value(self, value: Any) -> Any:
        return None if value is None else stored_text(str(value))

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> str | None:
        if value is None or "\uffff" not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


class AnyJson(_Json):
    """JSON kept as text: jsonb refuses NUL, reorders keys and rewrites numbers."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str:
        return _JSON.encode(value)

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        return None if value is None else [] if value == "[]" else json.loads(value)


class Locked:
    """Stands in for a value that cannot be decrypted. Saving it keeps the ciphertext."""

    stored = ""


class LockedError(Conflict, KeyError):
    """A locked value was needed. As a KeyError, it leaves only a blank in a template."""

    def __init__(self, value: Locked) -> None:
        super().__init__(f"What was given for this thread is {why_locked(value.stored)}.")

    __str__ = Exception.__str__


class _LockedText(Locked, str):
    pass


class _LockedDict(Locked, dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise LockedError(self)


class _LockedList(Locked, list[Any]):
    pass


class _Ciphertext(str):
    """A column's content, ready to be stored."""


class _Encrypting(_Json):
    """A field of an `OfThread` model. Empty values stay in clear, so queries can test for them."""

    def encrypted(self, value: Any) -> Any:
        if is_empty(value) or isinstance(value, Locked | _Ciphertext):
            return value
        return _Ciphertext(encrypt(json.dumps(value, separators=(",", ":"))))

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        value = super().pre_save(model_instance, add)
        if is_empty(value) or not isinstance(model_instance, OfThread):
            return value
        return self.encrypted(value) if model_instance.must_encrypt(self) else value

    def get_prep_value(self, value: Any) -> Any:
        if isinstance(value, Locked):
            return value.stored
        return (
            str.__str__(value) if isinstance(value, _Ciphertext) else super().get_prep_value(value)
        )

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        if value is None or not value.startswith(ENCRYPTED):
            return super().from_db_value(value, expression, connection)  # type: ignore[misc]
        if (text := decrypt(value)) is not None:
            return json.loads(text)
        kinds: dict[Any, type[Locked]] = {dict: _LockedDict, list: _LockedList}
        locked = (
            kinds[self.default]()
            if self.default in kinds
            else _LockedText(f"({why_locked(value)})")
        )
        locked.stored = value
        return locked


class EncryptedJson(_Encrypting, AnyJson):
    pass


class EncryptedText(_Encrypting, AnyText):
    pass


class Confidential(dict[str, Any]):
    """A value of a `DerivedJson` that is stored encrypted."""


class DerivedJson(EncryptedJson):
    """A record or NULL that is written without the ORM, so the value says how it is stored."""

    def get_prep_value(self, value: Any) -> Any:
        if value is None:
            return None
        secret = isinstance(value, Confidential)
        return super().get_prep_value(self.encrypted(value) if secret else value)

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        read = super().from_db_value(value, expression, connection)
        if isinstance(read, Locked):
            locked = _LockedDict()
            locked.stored = read.stored
            return locked
        return Confidential(read) if value and value.startswith(ENCRYPTED) else read


def is_empty(value: Any) -> bool:
    return value is None or (type(value) in (str, dict, list) and not value)


class EncryptingQuerySet(models.QuerySet[M]):
    def update(self, **values: Any) -> int:
        """Django calls no `pre_save` here."""
        model: Any = self.model
        for field in model.encrypting_fields():
            value = values.get(field.name)
            if not is_empty(value) and self.filter(**model.encrypted_where(field)).exists():
                values[field.name] = field.encrypted(value)
        return super().update(**values)


class AtCheckpoint:
    """A mixin for a model whose columns `ns` and `checkpoint_id` name a checkpoint."""

    ns: Any
    checkpoint_id: Any

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)


class OfThread(models.Model):
    """A row with encrypting fields. `THREAD` is the path from it to its thread."""

    THREAD: ClassVar[str] = "thread"
    # By a field's name: what else must be true of a row for that field to be encrypted.
    ENCRYPTED_ONLY_IF: ClassVar[dict[str, dict[str, Any]]] = {}

    objects = EncryptingQuerySet.as_manager()

    class Meta:
        abstract = True

    @classmethod
    def encrypting_fields(cls) -> list[_Encrypting]:
        return [field for field in cls._meta.fields if isinstance(field, _Encrypting)]

    @classmethod
    def encrypted_where(cls, field: _Encrypting) -> dict[str, Any]:
        """The filter for the rows in which this field is to be encrypted."""
        return cls.ENCRYPTED_ONLY_IF.get(field.name, {}) | {f"{cls.THREAD}__encrypted": True}

    def must_encrypt(self, field: _Encrypting) -> bool:
        wanted = self.encrypted_where(field).items()
        return all(attrgetter(path.replace("__", "."))(self) == value for path, value in wanted)

    def require_readable(self) -> None:
        """Call it before acting on the row: a stand-in must never be taken for what was given."""
        for field in self.encrypting_fields():
            if isinstance(value := getattr(self, field.name), Locked):
                raise LockedError(value)
