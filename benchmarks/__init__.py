"""The project's own measurements, each run by a `make bench-...` target. They are not shipped."""
