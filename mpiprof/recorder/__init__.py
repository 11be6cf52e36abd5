"""The C library that records MPI calls and NVTX ranges, and the layout of its files (see format.h)."""

from pathlib import Path

LIBRARY = Path(__file__).with_name("libmpiprof.so")
