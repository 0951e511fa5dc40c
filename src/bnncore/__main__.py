"""``python -m bnncore`` lists the backends."""

from bnncore import backends

for status in backends().values():
    print(status)
