"""Every patch and every use of an undocumented name of Python, Django, asgiref or a server.

None has a public equivalent. Where an upstream change would fail silently, `assert_internals()`
raises. `tests/unit/test_internals.py` keeps undocumented names out of the other packages.
"""
