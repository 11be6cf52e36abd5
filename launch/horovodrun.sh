#!/bin/bash
# HOSTFILE=hosts RUN=run launch/horovodrun.sh train.py [its arguments]
# Each host needs ssh without a password, and Horovod and mpiprof at the paths that they have here. They need share
# no disk.
set -eu

exec mpiprof --launcher horovodrun --hostfile "${HOSTFILE:-hosts}" -o "${RUN:-run}" "$(command -v python)" "$@"
