"""A stub of `shop.partner`. `statuses` lists the next responses, with None for an error."""

from types import SimpleNamespace

statuses = []


def post(order_id):
    status = statuses.pop(0) if statuses else 200
    if status is None:
        raise ConnectionError
    return SimpleNamespace(status_code=status, headers={"Retry-After": "7"})
