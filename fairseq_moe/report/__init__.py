"""Routing records, turned into numbers and a page."""
