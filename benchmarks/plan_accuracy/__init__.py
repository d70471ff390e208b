"""Checks the predictions of `omnistage plan` against a real sweep. See docs/planning.md."""
