"""LAMMPS melts a Lennard-Jones crystal. It has no ranges and no steps that mpiprof could know of."""

from lammps import lammps
from mpi4py import MPI
from workload import PLAN, Workload

work = Workload(MPI.COMM_WORLD.rank)
simulation = lammps(cmdargs=["-log", "lammps.log", "-screen", "none"])
# Neighbours are listed anew in each step, so that all steps are alike.
simulation.commands_string("""
units lj
lattice fcc 0.8442
region box block 0 14 0 14 0 14
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
neigh_modify delay 0 every 1 check no
fix move all nve
fix each all external pf/callback 1 1
thermo 10
""")
simulation.set_fix_external_callback("each", lambda *arguments: work.begin_step())
simulation.command(f"run {PLAN.steps}")
work.finish()
simulation.close()
