"""The tensor ops, by topic."""
