"""Fields and constraints. Workflows live in the packages above."""

from .access import Grant, Role, SignInLink, Token
from .audit import AuditEntry, AuditHead, AuditPayload
from .graphs import Graph
from .reviews import Decision, Review
from .runs import Run
from .sources import Source
from .threads import Checkpoint, Item, Revision, Thread, Write

__all__ = [
    "AuditEntry",
    "AuditHead",
    "AuditPayload",
    "Checkpoint",
    "Decision",
    "Grant",
    "Graph",
    "Item",
    "Review",
    "Revision",
    "Role",
    "Run",
    "SignInLink",
    "Source",
    "Thread",
    "Token",
    "Write",
]
