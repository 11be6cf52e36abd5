from mpiprof.rank.settings import Settings


def launch_warnings(settings: Settings) -> list[str]:
    return []
