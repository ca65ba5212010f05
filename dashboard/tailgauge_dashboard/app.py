"""The script that Streamlit runs for each visit."""

import streamlit as st

from tailgauge_dashboard.deployment import deployment_page
from tailgauge_dashboard.fleet import fleet_page
from tailgauge_dashboard.markup import load_styles
from tailgauge_dashboard.sla import sla_page

st.set_page_config(page_title="tailgauge", layout="wide")
load_styles()
pages = [
    st.Page(fleet_page, title="Fleet", default=True),
    st.Page(deployment_page, title="Deployment", url_path="deployment"),
    st.Page(sla_page, title="SLA", url_path="sla"),
]
st.navigation(pages, position="top").run()
