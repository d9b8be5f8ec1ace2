"""The `zellige` command."""

import signal
import sys

from ._native import command


def main() -> int:
    # Python would only act on Ctrl-C once the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return command(["zellige", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
