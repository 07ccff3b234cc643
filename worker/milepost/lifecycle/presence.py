"""`python -m milepost.lifecycle.presence`, which runs `milepost.workspace.presence`.

This name is in the specs of running pods, and the webhook and the worker's image may be of different releases.
"""

import sys

from milepost.workspace.presence import main

if __name__ == "__main__":
    main(*sys.argv[1:])
