"""A stub of `shop.orders` that records a call to any function."""

calls = []


def __getattr__(name):
    return lambda *args, **kwargs: calls.append((name, *args)) or [1]
