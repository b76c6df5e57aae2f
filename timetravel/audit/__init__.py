"""The audit trail of who did what, with its seals, exports, bundles and retention."""
