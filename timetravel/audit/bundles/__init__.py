"""One thread's evidence in one signed ZIP file. `docs/audit.md` describes its members."""

FORMAT = "timetravel evidence bundle 1"
MANIFEST, REPORT, RECEIPTS = "manifest.json", "report.html", "receipts.json"
# Each checkpoint repeats the whole state, at a distance that ZIP's own compression cannot see.
ROWS = "checkpoints.jsonl.zst"
LOGS, TRAIL, SEALS = "logs.jsonl", "trail.jsonl", "seals.jsonl"
MEMBERS = (REPORT, RECEIPTS, ROWS, LOGS, TRAIL, SEALS)

MAX_BYTES = 4 * 2**30  # once unpacked
