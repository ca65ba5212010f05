"""The provider's id of this machine, from local files only."""

import re
from pathlib import Path

from tailgauge_agent.sources.procfs import read_text

_FILES = (
    "run/cloud-init/.instance-id",  # Of this boot. The next one may have come with the disk image.
    "var/lib/cloud/data/instance-id",
    "sys/class/dmi/id/board_asset_tag",
    "sys/class/dmi/id/chassis_asset_tag",
    "sys/class/dmi/id/product_uuid",
)
# One word with a digit, unlike "To Be Filled By O.E.M.", "Amazon EC2" or "iid-datasource-none".
_ID = re.compile(r"(?=.*\d)[\w.:-]{4,200}", re.ASCII)
_PLACEHOLDER = re.compile(
    r"[0f-]+|(asset-?|tag-?)?0?1234(5(6(7(8(90?)?)?)?)?)?|iid-local\d*"
    r"|03000200-0400-0500-0006-000700080009|00020003-0004-0005-0006-000700080009"  # Unset firmware.
    r"|7783-7084-3265-9085-8269-3286-77",  # Every Azure machine's chassis.
    re.IGNORECASE,
)


def find_instance(root: Path = Path("/")) -> str | None:
    texts = (read_text(str(root / file)).strip() for file in _FILES)
    return next((text for text in texts if _ID.fullmatch(text) and not _PLACEHOLDER.fullmatch(text)), None)
