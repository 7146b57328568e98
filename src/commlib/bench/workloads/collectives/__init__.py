"""The OSU set of collectives and messages, beside MPI and other libraries."""
