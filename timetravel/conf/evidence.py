"""The `[audit]` table: sealing, and saving signed heads."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AuditConfig:
    """Periods are in seconds, and paths start from the folder of `timetravel.toml`."""

    seal_interval: float = 60
    heads_folder: str = ""
    head_interval: float = 3600
    signing_key: str = ""  # a PEM file; by default the key is derived from the secret key
    # Sources whose application deletes checkpoints, or resumes and edits threads, by design.
    expect_deletions: list[str] = field(default_factory=list)
    expect_outside: list[str] = field(default_factory=list)
