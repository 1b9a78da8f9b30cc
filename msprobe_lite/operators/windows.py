"""Which indices of a long axis are looked at."""


def rotating_spans(length: int, count: int, turn: int) -> list[range]:
    """The first and the last, where ragged tiles lie, and the rest spread between them, otherwise at each turn."""
    if count >= length:
        return [range(length)]
    if count < 3:
        start = (0, length - count, turn // 3 % (length - count + 1))[turn % 3]
        return [range(start, start + count)]
    ends = max(1, count // 4)
    between, room = count - 2 * ends, length - 2 * ends
    stride = max(1, room // between - 1 | 1)  # odd, so as not to keep to one lane of a tile
    start = ends + turn % (room - (between - 1) * stride)
    return [range(ends), range(start, start + (between - 1) * stride + 1, stride), range(length - ends, length)]
