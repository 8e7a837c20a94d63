"""The programs of benchmarks/programs.py, and how they are measured.

Each program imports its library as it is built, so that a missing one stops no other program.
"""

from . import estimation, language, linear_algebra, optimizers, quantum, science, vision

PROGRAMS = {
    name: program
    for family in (language, optimizers, linear_algebra, estimation, science, quantum, vision)
    for name, program in family.PROGRAMS.items()
}
