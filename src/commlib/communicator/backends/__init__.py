"""Collectives that another library carries out. docs/borrowed.md is the manual.

The core still checks that the ranks agree, and watches over them. Only the data takes another way.
"""
