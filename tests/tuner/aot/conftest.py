from support.isolation import no_interpreter, quiet_workers, scratch  # noqa: F401
