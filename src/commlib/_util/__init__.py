"""Deadlines, argument checks, logging and message formatting, for every layer."""
