"""Code that tests run in another process. The test process does not import it."""
