"""The tables: fields, constraints and query sets. Actions are in each feature's package."""

# Every import here is for export.
# ruff: noqa: F401
# mypy: implicit-reexport

from .accounts import (
    Grant,
    Identity,
    MaskStamp,
    Policies,
    Role,
    SignInCount,
    SignInLink,
    Submission,
    Token,
    TokenScope,
    TrailQuota,
)
from .audit import (
    AuditEntry,
    AuditHead,
    AuditPayload,
    Deletion,
    FormerKey,
    Hold,
    ImportedBundle,
    OutsideAction,
    RecentErasure,
    Round,
    Seal,
    Thinning,
    Tombstone,
    Trim,
    Watermark,
)
from .experiments import Case, CaseResult, Experiment, Suite, SuiteRun
from .monitoring import Alarm, Bucket, Delivery, FeedEntry, FeedHead, Handover, Survey, ThreadCount
from .reviews import Attempt, Decision, Review
from .runs import BulkResult, BulkRetry, Graph, Lease, Operation, Run, SetupAnswer, Share
from .sources import ServedGraph, Source
from .teamwork import Approval, Comment, OperationApproval
from .threads import (
    Checkpoint,
    Complaint,
    Item,
    LogImport,
    LogKey,
    LogLine,
    Note,
    Passage,
    Revision,
    Tag,
    Thread,
    Write,
)
