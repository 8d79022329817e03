"""The primitive record, `bind`, and graphs."""
