"""Contains `worker.run_job`, whose dotted path is stored in other backends' jobs."""
