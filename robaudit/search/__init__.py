"""Runs attacks against a model, and keeps account of what they find."""
