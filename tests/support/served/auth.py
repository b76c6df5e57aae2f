"""Custom authentication: the key `key-NAME`, as `x-api-key` or as a bearer token, is user NAME."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(headers: dict):
    def text(part):
        return part.decode() if isinstance(part, bytes) else part

    given = {text(name).lower(): text(value) for name, value in headers.items()}
    key = given.get("x-api-key") or given.get("authorization", "").removeprefix("Bearer ")
    if not key.startswith("key-"):
        raise Auth.exceptions.HTTPException(status_code=401, detail="Who are you?")
    return {"identity": key.removeprefix("key-"), "is_authenticated": True}
