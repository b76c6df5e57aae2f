"""From an edit in plain form to the object to store, which is what was typed or is refused."""

import uuid
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict
from pydantic import ValidationError

from .fields import Field, adapter_for
from .forms import difference, equal, shown
from .merging import Misfit, explain, merge, require_fitted

_ROLES = {"user": "human", "assistant": "ai"}


def coerce(name: str, data: Any, old: Any, field: Field) -> Any:
    """Raises `Misfit`."""
    if old is not None and equal(data, shown(old)):
        return old
    if _holds_messages(old, field):
        return _messages(name, data, old or [])
    value = merge(data, old, name, certain=old is not None)
    if adapter := adapter_for(field.type):
        try:
            value = adapter.validate_python(value, by_name=True)
        except ValidationError as error:
            raise Misfit(f"{name} is not valid: {explain(error)}") from None
    return _exact(name, data, value)


def _exact(path: str, data: Any, value: Any) -> Any:
    require_fitted(value)
    if found := difference(data, value, path):
        raise Misfit(found)
    return value


def _holds_messages(old: Any, field: Field) -> bool:
    if isinstance(old, list) and old:
        return all(isinstance(item, BaseMessage) for item in old)
    return field.messages


def _messages(name: str, data: Any, old: list[BaseMessage]) -> list[BaseMessage]:
    if not isinstance(data, list) or not all(isinstance(item, dict) for item in data):
        raise Misfit(f"{name} must be a list of messages, each with a type and content")
    messages = [_message(f"{name}[{index}]", item, old) for index, item in enumerate(data)]
    ids = [message.id for message in messages if message.id]
    if len(set(ids)) != len(ids):
        raise Misfit(f"{name} has two messages with the same id")
    return messages


def _message(path: str, data: dict[str, Any], old: list[BaseMessage]) -> BaseMessage:
    earlier = next((message for message in old if message.id == data.get("id")), None)
    if not data.get("id"):
        if unchanged := [message for message in old if equal(data, shown(message))]:
            return unchanged[0]
        earlier, data = None, {**data, "id": str(uuid.uuid4())}
    if "type" not in data and isinstance(role := data.get("role"), str):
        data = {key: item for key, item in data.items() if key != "role"}
        data["type"] = _ROLES.get(role, role)
    if earlier and data.get("type", earlier.type) == earlier.type:
        message: BaseMessage = _exact(path, data, merge(data, earlier, path))
        return message
    if data.get("type") in (None, "remove"):
        raise Misfit(f"{path} needs a type: human, ai, system or tool. To delete it, leave it out")
    fields = merge(data, None, path, certain=False)
    try:
        (message,) = messages_from_dict([{"type": data["type"], "data": fields}])
    except (ValueError, KeyError, TypeError) as error:
        raise Misfit(f"{path} is not a valid message: {explain(error)}") from None
    _exact(path, data, message)
    return message
