"""What the holder of a one-tenant token is told."""

from tailgauge.model.access import Grant
from tailgauge.model.names import clean_name
from tailgauge_agent.credentials import DeniedError


def tenant_for(caller: Grant, asked: str | None) -> str | None:
    """The refusal is the same whether or not the other tenant exists."""
    if caller.tenant and asked is not None and clean_name(asked) != caller.tenant:
        raise DeniedError(f"your access is to tenant {caller.tenant} only")
    return caller.tenant or asked
