"""Starts the processes of a job, supervises them, and reports why the job failed."""
