"""List the backends, or upgrade a stored object."""

import argparse
from pathlib import Path

from bnncore import BnnError, backends
from bnncore.storage.upgrade import upgrade

parser = argparse.ArgumentParser("python -m bnncore", description=__doc__)
command = parser.add_subparsers(dest="command").add_parser(
    "upgrade", description="Rewrite a pickle or torch.save file. Use it only on files you trust."
)
command.add_argument("old", type=Path)
command.add_argument("new", type=Path)
options = parser.parse_args()
if options.command is None:
    print(*backends().values(), sep="\n")
else:
    try:
        upgrade(options.old, options.new)
    except (BnnError, OSError) as error:
        parser.exit(1, f"{error}\n")
