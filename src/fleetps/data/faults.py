"""Says what is wrong with a slot file, and what to do about it."""

import re

from fleetps._native import MAX_LINE_BYTES
from fleetps.data.slots import Format, Slot, width_of
from fleetps.errors import FleetError

_SHOWN_BYTES = 60
_UNPACK = "Only plain and gzipped text can be read: unpack or convert it."
_SIGNATURES = {
    rb"\xff\xfe|(\0\0)?\xfe\xff|\0{0,3}([\t-~](\0|\0\0\0)){2}": (
        "is UTF-16 or UTF-32 text. Save it as UTF-8."
    ),
    rb"PK\x03\x04": f"is a zip archive. {_UNPACK}",
    rb"BZh\d1AY&SY": f"is compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ\0": f"is compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"is compressed with zstd. {_UNPACK}",
    rb"\x1f\x8b": f"is gzipped twice. {_UNPACK}",
    rb"PAR1\x15": "is a Parquet file. Pass format='parquet'.",
    rb"(?s).{257}ustar(\0|  \0)": f"is a tar archive. {_UNPACK}",
}


def check_head(path: str, head: bytes, format: Format, names: frozenset[bytes]) -> None:
    """Refuses a file whose first bytes show that it is not in this format."""
    for signature, problem in _SIGNATURES.items():
        if re.match(signature, head):
            raise FleetError(f"{path} {problem}")
    if format in ("multislot", "libsvm"):
        return
    # Undeclared slots are skipped, so a file read the wrong way round would give empty samples.
    pairs = [token.partition(b":") for token in head.split() if b":" in token]
    lefts, rights = {pair[0] for pair in pairs}, {pair[2] for pair in pairs}
    chosen, other = (lefts, rights) if format == "slot:value" else (rights, lefts)
    found, found_reversed = len(chosen & names), len(other & names)
    # A small value can pass for a numbered slot by chance, so numbers need more evidence.
    has_words = any(not re.fullmatch(rb"[-+.\deE]*", name) for name in other & names)
    repeats_like_names = found_reversed > 1 and len(other) < len(chosen)
    if found_reversed > 2 * found and (has_words or repeats_like_names):
        reverse = "value:slot" if format == "slot:value" else "slot:value"
        raise FleetError(
            f"{path} starts with {found} of the declared slots when read as {format!r}, and with "
            f"{found_reversed} when read the other way round. Pass format={reverse!r}."
        )


def bad_line(
    path: str,
    lines_before: int,
    fault: tuple[str, int, bytes, int, int, bytes],
    format: Format,
    slots: tuple[Slot, ...],
) -> FleetError:
    """`fault` is a `_native.LineFault`, which counts from after the first `lines_before`."""
    reason, index, token, count, number, line = fault
    number += lines_before
    where = f"{path}, line {number}" + (f", slot {slots[index].name!r}" if index >= 0 else "")
    cause, remedy = _explain(reason, _show(token), count, format, slots[index])
    return FleetError(f"{where}: {cause}. {_deeper_cause(reason, line, number, format) or remedy}")


def _show(token: bytes) -> str:
    return repr(token[:_SHOWN_BYTES].decode(errors="replace")) + "..." * (len(token) > _SHOWN_BYTES)


def _explain(reason: str, token: str, count: int, format: Format, slot: Slot) -> tuple[str, str]:
    order = "Declare every slot of the file, in the file's order."
    match reason:
        case "long":
            return f"the line is over the limit of {MAX_LINE_BYTES} bytes", "Put one sample a line."
        case "id":
            return (
                f"{token} is not an id, a whole number of 64 bits",
                "Declare fractions as a DenseSlot, and turn text into ids with fleetps.hash_ids.",
            )
        case "number":
            return f"{token} is not a finite float32", "Write a number such as 0.5 or -1e-3."
        case "weight":
            return (
                f"a feature has the value {token}, which this slot would drop",
                "Declare it with weighted=True, or as a DenseSlot.",
            )
        case "label":
            return f"{token} is not a label", "Start each line with one, or pass another format=."
        case "width" if count == 0 and format != "multislot":
            return (
                f"it has 0 values, but its width is {width_of(slot)}",
                "Mend the line, its name or format=, or give the DenseSlot a default=.",
            )
        case "width":
            return (
                f"it has {count} value{'s' * (count != 1)}, but its width is {width_of(slot)}",
                "A dense slot is never padded or cut: mend the line, the declaration or format=.",
            )
        case "name":
            return f"the name {token} has a quote, a separator or an unseen space", "Remove that."
        case "count":
            return f"{token} is not a count of values", order
        case "ended":
            return "the line ends before this slot does", f"Mend it if it is cut short. {order}"
        case "extra":
            return f"{token} follows this slot, the last that is declared", order
        case _:
            expected = "a number" if format == "multislot" else f"one {format} pair"
            if format == "libsvm":
                expected = "index:value or field:index:value"
            return f"{token} is not {expected}", "Separate tokens by spaces or tabs alone."


def _deeper_cause(reason: str, line: bytes, number: int, format: Format) -> str | None:
    """What the line as a whole suggests, where its first bad token is only a symptom."""
    line = line[: 1 << 16].removeprefix(b"\xef\xbb\xbf").strip()
    if b"\r" in line:
        return "The line has a carriage return inside it. End lines with LF or CRLF."
    if re.search(rb"[\0-\x08\x0b-\x1f]", line):
        return "The line has control characters. The file must be text, in UTF-8."
    if reason == "long":
        return None
    if line.startswith(b"#"):
        return "This looks like a comment, and slot files have none. Remove it."
    tokens = line.split()
    has_bare_label = len(tokens) > 1 and b":" not in tokens[0] and b":" in tokens[1]
    if format != "libsvm" and has_bare_label and re.fullmatch(rb"[-+.,\deE]+", tokens[0]):
        return "The line starts with a bare label. Pass format='libsvm'."
    if format == "multislot" and all(token.count(b":") == 1 for token in tokens):
        return "The line is made of pairs. Pass format='slot:value' or 'value:slot'."
    if format != "multislot" and len(tokens) > 1 and re.fullmatch(rb"[-+.\deE\s]+", line):
        return "The line has only numbers. If they are counts and values, pass format='multislot'."
    is_unlike_data = reason == "count" if format == "multislot" else b":" not in line
    if number == 1 and is_unlike_data and re.match(rb"[\"']?[A-Za-z_\x80-\xff]", line):
        return "This looks like a header line, and slot files have none. Remove it."
    return None
