"""Carrying credentials to other nodes, and keeping them out of messages."""

import os
import re
from contextlib import suppress

_SECRET_VARIABLE = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET|ACCOUNT)_KEY|ACCESS_KEY_ID)")
# These name this node's files or this node's identity, and would mislead another node.
_NODE_SPECIFIC = re.compile(r"AWS_(.*PROFILE|.*_FILE|CONTAINER_.*|ROLE_.*|EXECUTION_ENV|DATA_PATH|CA_BUNDLE)")
_NODE_IDENTITIES = ("assume-role-with-web-identity", "container-role", "iam-role")
_HUB_SETTINGS = ("HF_ENDPOINT", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s:@]*:[^\s@]+(?=@)")
_SIGNED_FIELD = re.compile(r"(?i)((?:Signature|Credential|Security-Token|AWSAccessKeyId)=)[^&\s,'\"]+")
_MIN_SECRET_LENGTH = 8  # A shorter one, such as a local server's "test", would blank ordinary words.

_remembered: set[str] = set()


def remember(*secrets: str | None) -> None:
    """Have `redact` blank secrets that came from somewhere other than the environment."""
    _remembered.update(secret for secret in secrets if secret)


def redact(text: str) -> str:
    """Blank this process's secrets, passwords in URLs and request signatures out of a message."""
    secrets = _remembered | {value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return _SIGNED_FIELD.sub(r"\1***", _PASSWORD_IN_URL.sub("***", text))


def portable_environment() -> dict[str, str]:
    """The variables with which a node that has no set-up for AWS or the Hub reaches what this process reaches.

    A profile is resolved into keys. A node's own identity, such as an instance role, is left behind.
    """
    own = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("AWS_", "FSSPEC_")) and not _NODE_SPECIFIC.fullmatch(name)
    }
    hub = {name: os.environ.get(name) for name in _HUB_SETTINGS} | {"HF_TOKEN": hub_token()}
    return _from_profile() | own | {name: value for name, value in hub.items() if value}


def hub_token() -> str | None:
    """The Hugging Face token of this process, which may be in the file that `hf auth login` writes."""
    token = os.environ.get("HF_TOKEN")
    # A login that cannot be renewed must not stop a run that never touches the Hub, nor must a missing package.
    with suppress(Exception):
        import huggingface_hub

        token = huggingface_hub.get_token()
    remember(token)
    return token


def _from_profile() -> dict[str, str]:
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    if not any(os.path.isfile(os.path.expanduser(file)) for file in files):
        return {}
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    found = {}
    try:
        profile = session.get_scoped_config()
        found = {"AWS_DEFAULT_REGION": profile.get("region"), "AWS_ENDPOINT_URL": profile.get("endpoint_url")}
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        if "AWS_ENDPOINT_URL" not in os.environ:
            found["AWS_ENDPOINT_URL_S3"] = services.get("s3", {}).get("endpoint_url")
        for identity in _NODE_IDENTITIES:
            session.get_component("credential_provider").remove(identity)
        if credentials := session.get_credentials():
            keys = credentials.get_frozen_credentials()
            remember(keys.access_key, keys.secret_key, keys.token)
            found["AWS_ACCESS_KEY_ID"] = keys.access_key
            found["AWS_SECRET_ACCESS_KEY"] = keys.secret_key
            found["AWS_SESSION_TOKEN"] = keys.token
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        # A stale profile must not stop a run that never touches S3. One that does is told by its first request.
        pass
    return {name: value for name, value in found.items() if value}
