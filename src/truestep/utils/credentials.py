"""Telling credentials from other text, and hiding them."""

import re

HIDDEN = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|connection_?string"
    r"|(api|access|account|private|license|subscription|encryption|signing|customer)_?key"
    r"|(^|_)(key|auth|pwd|pass|cookies?|sas|dsn|webhook(_url)?)$|token$"
)
# A tokenizer's special tokens, and the few other settings that only sound secret.
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|padding|unk|sep|cls|class|mask|start|end|stop|blank|special|image"
    r"|video|audio|per|next|last|first)_token$"
    r"|(^|_)(text|label|input|output|target|source|sort|metric|image|data|id)_key$"
    r"|(^|_)(forward|backward|single|one|two|first|second|low|high)_pass$"
)
# The second form is a password with a slash in it, which a port and a path are not.
_URL_USER = re.compile(r'(?<=://)(?:[^/\s"]+|[^/\s":]+:(?!\d+/|//)[^\s"@]{1,200})@')
_URL_QUERY = re.compile(
    r"(?i)([?&;][\w.-]{0,40}(?:sig|signature|token|key|keyid|secret|password|credential|auth)=)"
    r"[^&\s\"']+"
)
_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)


def scrub(text: str) -> str:
    """Hide a URL's user, password and signature, and tokens of well-known forms."""
    text = _URL_USER.sub(lambda user: _hide(user[0][:-1]) + "@", text)
    text = _URL_QUERY.sub(lambda pair: pair[1] + _hide(pair[0][len(pair[1]) :]), text)
    return _KNOWN_TOKEN.sub(HIDDEN, text)


def is_reference(value: object) -> bool:
    """Whether this only names the environment variable that holds a secret."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def was_hidden(key: str, value: object) -> bool:
    in_url = isinstance(value, str) and (f"://{HIDDEN}@" in value or f"={HIDDEN}" in value)
    return (in_url and "://" in str(value)) or (value == HIDDEN and is_secret(key))


def _hide(secret: str) -> str:
    password = secret.partition(":")[2]
    return secret if is_reference(secret) or is_reference(password) else HIDDEN


def is_secret(key: str) -> bool:
    words = "_".join(_WORDS.findall(key)).lower()
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)
