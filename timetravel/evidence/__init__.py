"""What an auditor is shown and given: seals, outside actions, exports and bundles."""
