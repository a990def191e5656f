"""Credentials, known by a file's name or by their own form. A model recites what its corpus holds."""

import re
from pathlib import PurePath

_BACKUP = re.compile(r"(\.(bak|backup|old|orig|gz)|~)+$")
_KEY_SUFFIXES = {
    *(".pem", ".key", ".p8", ".p12", ".pfx", ".ppk", ".jks", ".keystore", ".keytab", ".kdbx"),
    *(".env", ".ovpn", ".tfvars", ".tfstate", ".htpasswd", ".kubeconfig"),
    *(".secret", ".secrets", ".token", ".credentials"),
}
_STAGE = re.compile(r"\.(local|dev|development|staging|prod|production)(?=\.|$)")
_SETTINGS_SUFFIXES = {
    *("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties"),
    *(".csv", ".tsv", ".xml"),
}
"""With these, the rest of the name decides. So `secrets.yaml` is credentials, and `secrets.py` is source."""
_CREDENTIAL_STEM = re.compile(
    r"""(.*[-_. ])?(credentials?|creds|secrets?|passwords?|passwd|htpasswd|netrc|pgpass|kubeconfig|tfvars
                    |(api|access|auth|secret|private|licen[cs]e)[-_. ]?(keys?|tokens?)|token)
       |(.*\.)?env
       |(id_(rsa|dsa|ecdsa|ed25519)|client_secret|service[-_]?account[-_]?key|ssh_host_\w+_key).*
    """,
    re.VERBOSE,
)
_CREDENTIAL_FOLDERS = {"secrets", "credentials"}

# The body must follow, since source code that handles keys spells their first line too.
_PRIVATE_KEY = re.compile(
    r"(?:BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY|PuTTY-User-Key-File-\d)(?s:.{0,400}?)[A-Za-z0-9+/]{40,}"
    r"|AGE-SECRET-KEY-1[A-Z0-9]{58}"
)
_TOKEN_FORMS = (
    r"(?:AKIA|ASIA)[A-Z2-7]{16}\b",  # AWS
    r"(?i:aws_?secret_?access_?key)\W{1,8}[A-Za-z0-9+/]{40}",
    r"gh[pousr]_[A-Za-z0-9]{36,}",  # GitHub
    r"github_pat_\w{50,}",
    r"glpat-[\w-]{20,}",  # GitLab
    r"xox[abeprs]-\d+-[\w-]{20,}",  # Slack
    r"hooks\.slack\.com/services/T\w{6,12}/B\w{6,12}/\w{20,}",
    r"sk-(?:proj|svcacct|admin|ant|or)-[\w-]{40,}",  # OpenAI, Anthropic, OpenRouter
    r"sk-[A-Za-z0-9]{32,}",
    r"[sr]k_live_[A-Za-z0-9]{20,}",  # Stripe
    r"AIza[\w-]{35}",  # Google
    r"ya29\.[\w-]{40,}",
    r"GOCSPX-[\w-]{28}",
    r"AccountKey=[A-Za-z0-9+/]{86}==",  # Azure
    r"hf_[A-Za-z0-9]{34,}",  # Hugging Face
    r"npm_[A-Za-z0-9]{36}",
    r"pypi-Ag[\w-]{50,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    r"eyJ[\w-]{10,500}\.eyJ[\w-]{10,8000}\.[\w-]{20,}",  # a signed JSON Web Token
)
# A token starts a word, or follows an escape such as \n in a quoted string.
_ACCESS_TOKEN = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:{'|'.join(_TOKEN_FORMS)})", re.ASCII)
_PLACEHOLDER = re.compile(r"EXAMPLE|[xX]{12}|0{12}")


def is_named_like_credentials(path: PurePath) -> bool:
    """`path` starts below the folder that the user named."""
    name = PurePath(_STAGE.sub("", _BACKUP.sub("", path.name.lower())))
    in_their_folder = not _CREDENTIAL_FOLDERS.isdisjoint(part.lower() for part in path.parent.parts)
    if name.suffix in _SETTINGS_SUFFIXES:
        return in_their_folder or bool(_CREDENTIAL_STEM.fullmatch(name.stem))
    return name.suffix in _KEY_SUFFIXES


def secret_in(text: str) -> str | None:
    """The kind of secret that a text holds, in words."""
    if _PRIVATE_KEY.search(text):
        return "a private key"
    if any(not _PLACEHOLDER.search(token[0]) for token in _ACCESS_TOKEN.finditer(text)):
        return "an access token"
    return None


def up_to_a_secret(message: str) -> str:
    """All that follows is dropped too, since it may be more of the secret."""
    starts = [found.start() for form in (_PRIVATE_KEY, _ACCESS_TOKEN) if (found := form.search(message))]
    return message[: min(starts)] + "[secret]" if starts else message
