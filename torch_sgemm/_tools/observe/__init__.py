"""Watches a program of the user's: the session of `run`, the profile, `verify` and compare()."""
