"""What a request is filed under when there is no room for one of its names."""

from collections.abc import Set
from dataclasses import replace

from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.requests import Cohort, Replica, Vantage

WHOLE_ROW = "row"  # Stands among the labels when the table itself is full.


def overflow_replica(replica: Replica, labels: Set[str]) -> Replica:
    """Replaces the names of these labels. It keeps the deployment if it can, as objectives go by that."""
    is_engine, lacks_deployment = replica.vantage is Vantage.ENGINE, "deployment" in labels
    return Replica(
        OVERFLOW_NAME if lacks_deployment else replica.deployment,
        name=OVERFLOW_NAME if is_engine else None,
        simulated=replica.simulated,
        vantage=replica.vantage,
        source=OVERFLOW_NAME if "source" in labels else replica.source,
        model=None if is_engine else OVERFLOW_NAME,
        provisional_name=None if lacks_deployment else replica.provisional_name,
        role=replica.role,
    )


def overflow_cohort(cohort: Cohort, labels: Set[str]) -> Cohort:
    """Replaces the names of these labels. In a full table it keeps the tenant, whose contract is at stake."""
    is_full = WHOLE_ROW in labels
    return replace(
        cohort,
        model=cohort.model and (OVERFLOW_NAME if is_full or "model" in labels else cohort.model),
        tenant=OVERFLOW_NAME if "tenant" in labels else cohort.tenant,
        failure=None if is_full else cohort.failure,
    )
