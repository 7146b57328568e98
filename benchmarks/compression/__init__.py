"""Measures the codecs, and what compression does to accuracy and to the time on slow links."""
