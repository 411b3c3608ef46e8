"""The process lifecycle: the queue's startup, forks, signals, shutdown and test runs."""
