"""Inter-process communication between a project's processes on one host, over Unix sockets."""
