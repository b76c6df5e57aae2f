"""The tables: fields, constraints and query sets. Actions are in each feature's package."""

from .accounts import (
    Grant,
    Identity,
    MaskStamp,
    Policies,
    Role,
    SignInCount,
    SignInLink,
    Token,
    TokenScope,
    TrailQuota,
)
from .audit import (
    AuditEntry,
    AuditHead,
    AuditPayload,
    ImportedBundle,
    OutsideAction,
    Seal,
    Watermark,
)
from .experiments import Experiment
from .graphs import Graph, SetupAnswer
from .health import Alarm, Bucket, Survey, ThreadCount
from .live_actions import BulkResult, BulkRetry, Operation
from .logs import LogImport, LogKey, LogLine
from .notifications import Delivery, FeedEntry, FeedHead, Handover
from .retention import Deletion, FormerKey, Hold, RecentErasure, Round, Thinning, Tombstone, Trim
from .reviews import Attempt, Decision, Review
from .runs import Lease, Run, Share
from .search import Passage, Tag
from .sources import Source
from .suites import Case, CaseResult, Suite, SuiteRun
from .teamwork import Approval, Comment, OperationApproval
from .threads import Checkpoint, Complaint, Item, Note, Revision, Thread, Write

__all__ = [
    "Alarm",
    "Approval",
    "Attempt",
    "AuditEntry",
    "AuditHead",
    "AuditPayload",
    "Bucket",
    "BulkResult",
    "BulkRetry",
    "Case",
    "CaseResult",
    "Checkpoint",
    "Comment",
    "Complaint",
    "Decision",
    "Deletion",
    "Delivery",
    "Experiment",
    "FeedEntry",
    "FeedHead",
    "FormerKey",
    "Grant",
    "Graph",
    "Handover",
    "Hold",
    "Identity",
    "ImportedBundle",
    "Item",
    "Lease",
    "LogImport",
    "LogKey",
    "LogLine",
    "MaskStamp",
    "Note",
    "Operation",
    "OperationApproval",
    "OutsideAction",
    "Passage",
    "Policies",
    "RecentErasure",
    "Review",
    "Revision",
    "Role",
    "Round",
    "Run",
    "Seal",
    "SetupAnswer",
    "Share",
    "SignInCount",
    "SignInLink",
    "Source",
    "Suite",
    "SuiteRun",
    "Survey",
    "Tag",
    "Thinning",
    "Thread",
    "ThreadCount",
    "Token",
    "TokenScope",
    "Tombstone",
    "TrailQuota",
    "Trim",
    "Watermark",
    "Write",
]
