"""The project's own measurements, each with a target in the Makefile. They are not shipped."""
