"""Reasoning in a form that clients hand back unread, so that it reaches the next turn's prompt.

It is an encoding, and neither secret nor signed: a client may write any history that it likes.
"""

from base64 import b64decode, b64encode

_PREFIX = "tokenbus1."


def seal(reasoning: str) -> str:
    return _PREFIX + b64encode(reasoning.encode()).decode()


def unseal(sealed: str | None) -> str:
    """Empty for what another server has sealed."""
    if sealed is None or not sealed.startswith(_PREFIX):
        return ""
    try:
        return b64decode(sealed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
