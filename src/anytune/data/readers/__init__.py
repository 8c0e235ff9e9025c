"""Finds the data that a user names, and streams its rows. `sources.find_sources` is the way in."""
