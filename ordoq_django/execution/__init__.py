"""The Django integration of a job: enqueueing, transactions, connections and execution."""
