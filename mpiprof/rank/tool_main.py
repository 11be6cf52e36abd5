"""Starts either half of what surrounds an NVIDIA tool. It is run by path, as the supervisor is."""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path = [*(entry for entry in sys.path if entry != here), os.path.dirname(os.path.dirname(here))]

    from mpiprof.rank import tool_inside, tool_outside

    if sys.argv[1].isdecimal():
        tool_inside.run(int(sys.argv[1]))
    tool_outside.run(sys.argv[1], sys.argv[2:], [sys.executable, "-S", os.path.abspath(__file__)])
