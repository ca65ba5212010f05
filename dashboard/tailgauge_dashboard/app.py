"""The script that Streamlit runs for each visit."""

import streamlit as st

from tailgauge_dashboard import deployment, fleet, gpus, incident, request, runs, setup, sla

st.set_page_config(page_title="tailgauge", layout="wide")
pages = [
    st.Page(fleet.page, title="Fleet", default=True),
    st.Page(deployment.page, title="Deployment", url_path="deployment"),
    st.Page(incident.page, title="Incident", url_path="incident"),
    st.Page(request.page, title="Request", url_path="request"),
    st.Page(gpus.page, title="GPUs", url_path="gpus"),
    st.Page(sla.page, title="SLA", url_path="sla"),
    st.Page(runs.page, title="Compare and certify", url_path="runs"),
    st.Page(setup.page, title="Set-up", url_path="setup"),
]
# Streamlit's own menu would drop the range and the zone from the address.
st.navigation(pages, position="hidden").run()
