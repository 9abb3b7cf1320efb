"""The formats and patterns of strings that schema generators write."""

ENFORCED_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}  # by llguidance

# llguidance's own dates allow year 0, a leap second and any 29 February, which validators refuse.
_LEAP_YEAR = r"[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"(?:[1-9]\d{{3}}-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"
_BASE64 = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"


def _uuid(version: int) -> str:
    digit = "[0-9a-f]"
    return f"{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}"


def _some(units: str) -> str:
    """Amounts of one or more of the units, in their order."""
    a, b, c = (rf"\d+{unit}" for unit in units)
    return f"(?:{a}(?:{b})?(?:{c})?|{b}(?:{c})?|{c})"


# An empty pattern: the format says what a string is for, and any string will do.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "base64": _BASE64,
    "byte": _BASE64,
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **dict.fromkeys(["binary", "password", "path", "file-path", "directory-path"], ""),
}

# A grammar cannot look ahead. Each of these allows no more than the pattern that it stands for.
_WITHOUT_LOOKAHEAD = {
    # pydantic 2.12's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(?:\d+\.?\d*|\.\d+)$",
    # zod's email in 4.1
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^[\w+-]+(?:\.[\w+-]+)*@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    # zod's duration
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(?:\d+W|{_some('YMD')}|(?:{_some('YMD')})?T{_some('HMS')})$"
    ),
}


def without_lookahead(pattern: str) -> str:
    return _WITHOUT_LOOKAHEAD.get(pattern, pattern)
