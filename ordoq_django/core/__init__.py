"""The framework-independent queue. Nothing in this package imports Django."""
