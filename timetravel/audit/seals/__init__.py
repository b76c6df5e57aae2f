"""Seals: digests of archived rows on the audit trail, which show any later change."""
