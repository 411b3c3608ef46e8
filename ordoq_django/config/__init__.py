"""Settings and options, and how they combine into a `TaskSpec` for each task."""
