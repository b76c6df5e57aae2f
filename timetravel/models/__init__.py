"""Fields and constraints. Workflows live in the packages above."""

from . import delivery, evidence, health, leases, masking, operations, retention, suites  # noqa: F401
from .access import Grant, Role, SignInLink, Token
from .audit import AuditEntry, AuditHead, AuditPayload
from .experiments import Experiment
from .graphs import Graph, SetupAnswer
from .logs import LogImport, LogKey, LogLine
from .notes import Complaint, Note
from .reviews import Attempt, Decision, Review
from .runs import Run
from .search import Passage, Tag
from .sources import Source
from .teamwork import Approval, Comment
from .threads import Checkpoint, Item, Revision, Thread, Write

__all__ = [
    "Approval",
    "Attempt",
    "AuditEntry",
    "AuditHead",
    "AuditPayload",
    "Checkpoint",
    "Comment",
    "Complaint",
    "Decision",
    "Experiment",
    "Grant",
    "Graph",
    "Item",
    "LogImport",
    "LogKey",
    "LogLine",
    "Note",
    "Passage",
    "Review",
    "Revision",
    "Role",
    "Run",
    "SetupAnswer",
    "SignInLink",
    "Source",
    "Tag",
    "Thread",
    "Token",
    "Write",
]
