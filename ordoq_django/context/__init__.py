"""Propagates context from the code that enqueues a job to the job."""
