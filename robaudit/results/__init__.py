"""Stored records, and all that is worked out from them. Nothing here imports torch."""
