"""Prints Markdown tables a row at a time."""


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))
