"""The built-in procedures that are not tensor ops."""
