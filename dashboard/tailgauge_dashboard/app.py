"""The script that Streamlit runs for each visit."""

from functools import partial

import streamlit as st

from tailgauge_dashboard import deployment, fleet, gpus, incident, request, runs, setup, sla, tenant
from tailgauge_dashboard.parts.frame import only_tenant

_PAGES = {
    "": ("Fleet", fleet.page),
    "deployment": ("Deployment", deployment.page),
    "incident": ("Incident", incident.page),
    "request": ("Request", request.page),
    "gpus": ("GPUs", gpus.page),
    "sla": ("SLA", sla.page),
    "runs": ("Compare and certify", runs.page),
    "setup": ("Set-up", setup.page),
}

st.set_page_config(page_title="tailgauge", layout="wide")
whose = only_tenant()
pages = [
    st.Page(
        partial(tenant.page, path, whose) if whose else draw,
        title=title,
        url_path=path or "fleet",
        default=not path,
    )
    for path, (title, draw) in _PAGES.items()
]
# Streamlit's own menu would drop the range and the zone from the address.
st.navigation(pages, position="hidden").run()
