"""How sizes and users' names are written in messages, and how often a warning repeats."""


def name_bytes(size: float) -> str:
    power = min((max(int(size), 1).bit_length() - 1) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def is_milestone(count: int) -> bool:
    """Whether `count` is a power of two. A warning that could come every step is logged then."""
    return count & (count - 1) == 0


def shown(text: str) -> str:
    """Escapes control characters, so that a user's name for something cannot steer a terminal."""
    return text if text.isprintable() else repr(text)
