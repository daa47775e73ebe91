"""Whose a request is, and who may reach it.

A tenant is the name of an API key. It is random, so it says nothing about the key.
"""

import hmac

ANONYMOUS = ""
"""The tenant of a call without a key, and of all that was stored before keys were told apart."""
ADMIN = "admin"


def may_see(caller: str, owner: str) -> bool:
    return caller == ADMIN or owner in (caller, ANONYMOUS)


def scoped(tenant: str, key: str | None) -> str:
    """A cache salt or routing key that no other tenant can produce."""
    return hmac.digest(tenant.encode(), (key or "").encode(), "sha256").hex()
