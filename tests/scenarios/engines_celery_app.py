"""A Celery app that uses the Redis server at `REDIS_URL`."""

import os

from celery import Celery

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.result_extended = True
app.set_default()
