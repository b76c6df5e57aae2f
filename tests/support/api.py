"""A client for the REST API."""

import json
import re

from django.test import Client
from jsonschema import Draft202012Validator

from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL


def as_json_schema(schema):
    if isinstance(schema, list):
        return list(map(as_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {key: as_json_schema(value) for key, value in schema.items() if key != "nullable"}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") else converted


class Api:
    """Every reply that the OpenAPI document describes is checked against it."""

    document = None

    def __init__(self, role="admin"):
        self.token = create_token(actor=SHELL, name=f"a {role}", role=role)
        self.client = Client(headers={"Authorization": f"Bearer {self.token}"})
        Api.document = Api.document or as_json_schema(self.client.get("/api/v1/schema/").json())
        self.paths = Api.document["paths"]

    def get(self, path, **query):
        return self._checked("get", path, self.client.get(f"/api/v1/{path}", query))

    def post(self, path, body):
        text = body if isinstance(body, str | bytes) else json.dumps(body)
        return self._checked(
            "post", path, self.client.post(f"/api/v1/{path}", text, "application/json")
        )

    def _checked(self, method, path, reply):
        described = self.paths["/" + re.sub(r"\d+", "{id}", path)][method]["responses"]
        assert reply.status_code >= 400 or str(reply.status_code) in described
        if answer := described.get(str(reply.status_code)):
            schema = answer["content"]["application/json"]["schema"]
            whole = schema | {"components": Api.document["components"]}
            Draft202012Validator(whole).validate(reply.json())
        return reply.status_code, reply.json()
