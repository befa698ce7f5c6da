"""Finds credentials in text and hides them, before the text is shown or saved."""

import re
from collections.abc import Mapping

HIDDEN = "***"

# The next three patterns are matched against a name that was converted to snake_case.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|connection_?string"
    r"|(api|access|account|private|license|subscription|encryption|signing|customer)_?key"
    r"|(^|_)(hf|hub|api|auth|access|refresh|bearer|session|github|gh|gitlab|slack|bot)_token_"
    r"|(^|_)(key|auth|pwd|pass|pat|jwt|creds|cookies?|sas|dsn|webhook(_url)?)$|token$"
)
# Applies only to upper-case names: `MY_TOKEN_PROD` is a secret, but `token_mixer` is a setting.
_SECRET_UPPER_CASE_NAME = re.compile(
    r"(^|_)(token|key|pwd|pass)_(?!(id|type|len|length|size|dim|count|limit|budget|dropout)s?$)"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|padding|unk|sep|cls|class|mask|start|end|stop|blank|special|image"
    r"|video|audio|per|next|last|first)_token$"
    r"|(^|_)(text|label|input|output|target|source|sort|metric|image|data|id)_key$"
    r"|(^|_)(forward|backward|single|one|two|first|second|low|high)_pass$"
)

_REFERENCE = r"\$\{oc\.env:\w+\}"
_QUOTED = r"\"[^\"\n]*\"|'[^'\n]*'"
_BRACED = r"\{[^}\n]{0,200}\}"
_BARE = r"[^\s;\"'=][^\s;\"']{0,4000}"
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})"
_PARAMETER = r"[\w.-]{0,40}(?:sig|signature|token|key|keyid|secret|password|credential|auth)"
# These patterns find name-value pairs. The value is hidden if the name looks like a secret's.
# A lookahead matches the value, so that a nested pair is found too, as in `--env=TOKEN=x`.
_NAMED_VALUES = [
    # name=value, as in a connection string or a command. ODBC puts a value in braces.
    re.compile(rf"{_NAME}(?:=| = )(?=(?P<value>{_QUOTED}|{_BRACED}|{_BARE}))"),
    # --name value
    re.compile(rf"(?<![\w-])(?P<name>--[\w-]{{1,80}}) +(?=(?P<value>{_QUOTED}|[^\s-]\S*))"),
    # "name": "value", as in JSON or the repr of a dict
    re.compile(rf"{_NAME}[\"']: ?(?=(?P<value>{_QUOTED}))"),
    # name: value on a line of its own, as in YAML
    re.compile(rf"(?m)^[ \t]*{_NAME}: (?=(?P<value>\S+)$)"),
]
# These patterns find credentials directly. The text in the capture group is always hidden.
_CREDENTIALS = [
    # A URL's user and password. A password may contain a slash, but `:8000/` is a port and a path.
    re.compile(r'(?<=://)([^/\s"]+|[^/\s":]+:(?!\d+/|//)[^\s"@]{1,200})@'),
    re.compile(rf"(?i)[?&]{_PARAMETER}=([^&\s\"']+)"),
    re.compile(rf"(?i);{_PARAMETER}=({_BRACED}|[^&;\s\"']+)"),
    re.compile(r"(?<!\S)(?:-u|--user)[ =][^\s:]+:(\S+)"),
    re.compile(r"Bearer ([\w.~+/=-]{8,})"),
    re.compile(r"(?i)\b(?:x-[\w-]{1,40}|api)-(?:key|token): ([^\s\"']+)"),
    re.compile(r"(?i)\bauthorization: (?:(?:basic|bearer|token) )?([^\s\"']+)"),
    re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)(?:-----END|\Z)"),
    # API tokens with a well-known prefix. `eyJ` starts a JSON web token.
    re.compile(
        r"\b(hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|wandb_v1_)\w{30,}|A[KS]IA[A-Z0-9]{16}"
        r"|(?:sk-|AIza)[\w-]{30,}|(?:glpat|xox[abps])-[\w-]{20,}"
        r"|(?<!-)eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)\b"
    ),
]
_NOT_A_SECRET = re.compile(rf"(?i)[\"']?(true|false|none|null|\.\.\.|(\S*:)?{_REFERENCE})[\"',.)]*")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/:]*(?::.*)?@|\?.*")

_variable_of: dict[str, str] = {}


def is_secret(name: str) -> bool:
    """Whether a setting or an environment variable is named like a credential."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _HARMLESS_NAME.search(words):
        return False
    if name.isupper() and _SECRET_UPPER_CASE_NAME.search(words):
        return True
    return _SECRET_NAME.search(words) is not None


def is_reference(value: object) -> bool:
    """Whether the value is just `${oc.env:NAME}`, which names a variable and reveals no secret."""
    return isinstance(value, str) and re.fullmatch(_REFERENCE, value) is not None


def set_secret_variables(variables: Mapping[str, str]) -> None:
    """Make `scrub` replace each of these variables' values with `${oc.env:NAME}` from now on."""
    _variable_of.clear()
    _variable_of.update({value: name for name, value in variables.items()})


def public_url(url: str) -> str:
    """A URL without its user, password and query."""
    return _URL_CREDENTIALS.sub("", url) if "://" in url else url


def scrub(text: str, *, url: str = "") -> str:
    """Return `text` with its credentials hidden.

    Pass `url` if the text is an error about that URL, since the error may quote just the password.
    """
    for secret in re.findall(r"[^:@?&=]{4,}", ":".join(_URL_CREDENTIALS.findall(url))):
        text = text.replace(secret, HIDDEN)
    if _variable_of:
        text = _replace_variables(text)
    for pattern in _CREDENTIALS:
        text = _hide(text, [found.span(1) for found in pattern.finditer(text)])
    for pattern in _NAMED_VALUES:
        text = _hide(text, [_secret_span(found) for found in pattern.finditer(text)])
    return text


def _replace_variables(text: str) -> str:
    patterns = []
    for value in sorted(_variable_of, key=len, reverse=True):
        # Match a short value only as a whole word, since it may occur by chance in other words.
        patterns.append(
            re.escape(value) if len(value) >= 6 else rf"(?<!\w){re.escape(value)}(?!\w)"
        )

    def reference(found: re.Match[str]) -> str:
        return f"${{oc.env:{_variable_of[found[0]]}}}" if found[0] in _variable_of else found[0]

    # Match existing `${oc.env:NAME}` references first, so that scrubbing twice leaves them intact.
    return re.sub("|".join([_REFERENCE, *patterns]), reference, text)


def _secret_span(found: re.Match[str]) -> tuple[int, int]:
    """The (start, end) of a name-value pair's value, or an empty span if it is not a secret."""
    start, end = found.span("value")
    # Ignore the plain name `key`. It is common in code and prose, as in `sorted(words, key=len)`.
    if found["name"].lower() == "key" or not is_secret(found["name"]):
        return start, start
    if found["value"][0] in "\"'":
        return start + 1, end - 1
    # In a URL's query string, the value ends at the next `&`.
    if found.string.endswith(("?", "&"), 0, found.start()):
        return start, start + len(found["value"].partition("&")[0])
    return start, end


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in spans:
        if position <= start < end and not _NOT_A_SECRET.fullmatch(text, start, end):
            parts += [text[position:start], HIDDEN]
            position = end
    return "".join(parts) + text[position:]
