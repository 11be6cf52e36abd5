from mpiprof.rank.settings import Settings


def settle_tracer(settings: Settings, size: int) -> tuple[Settings, list[str]]:
    return settings, []
