"""An evidence bundle back to its rows, once its checksums hold."""

import hashlib
import io
import zipfile
import zlib
from pathlib import Path

from pydantic import ValidationError

from tailgauge.model import bundles
from tailgauge.model.bundles import Manifest
from tailgauge.model.requests import Requests
from tailgauge.model.samples import Series
from tailgauge.readers.batches import BatchReader
from tailgauge.readers.spans import SpanReader
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_agent.otlp.bodies import parse_json
from tailgauge_agent.otlp.from_json import export_from_json

_NEEDED = (bundles.MANIFEST_FILE, bundles.SPANS_FILE, bundles.SAMPLES_FILE)
_MAX_FILE_BYTES = 2**30
# The zip module lets out the errors of whatever reads a damaged name, offset or version.
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError, ValueError)

Contents = tuple[Manifest, Requests, list[Series]]


def is_bundle(path: Path) -> bool:
    """A zip file or an unpacked folder. Anything else that is wrong with it is for `read_bundle` to say."""
    try:
        if path.is_dir():
            return (path / bundles.MANIFEST_FILE).exists()
        if not path.is_file():  # A pipe cannot be looked at twice.
            return False
        with path.open("rb") as file:
            head = file.read(30 + len(bundles.PAGE_FILE))
        if head.startswith(b"PK\x03\x04") and head.endswith(bundles.PAGE_FILE.encode()):
            return True
        with zipfile.ZipFile(path) as archive:
            return any(Path(name).name == bundles.MANIFEST_FILE for name in archive.namelist())
    except _DAMAGE:
        return False


def read_bundle(source: Path | bytes) -> Contents:
    name = str(source) if isinstance(source, Path) else "the bundle"
    try:
        files = _files(source, name)
    except _DAMAGE as error:
        raise TailgaugeError(f"cannot read {name}: it is damaged or cut short ({error})") from None
    _verify(files, name)
    try:
        document = parse_json(files[bundles.MANIFEST_FILE])
        if (
            version := document.get("format") if isinstance(document, dict) else None
        ) != bundles.BUNDLE_FORMAT:
            raise TailgaugeError(
                f"{name} has format {version!r:.20}; this release reads format {bundles.BUNDLE_FORMAT}"
            )
        manifest = Manifest.model_validate(document)
    except BadPayloadError as error:
        raise TailgaugeError(f"{name}: {bundles.MANIFEST_FILE}: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise TailgaugeError(f"{name}: {bundles.MANIFEST_FILE}: {where}: {problem['msg']}") from None
    spans, batches = SpanReader(), BatchReader()
    try:
        for line in files[bundles.SPANS_FILE].splitlines():
            spans.read(export_from_json(parse_json(line, most_values=None)))
        for line in files[bundles.SAMPLES_FILE].splitlines():
            batches.read(parse_json(line, most_values=None))
    except BadPayloadError as error:
        raise TailgaugeError(f"{name} has a row that cannot be read: {error}") from None
    return manifest, spans.requests(), batches.series()


def _files(source: Path | bytes, bundle_name: str) -> dict[str, bytes]:
    known = (*_NEEDED, bundles.PAGE_FILE, bundles.CHECKSUMS_FILE)
    if isinstance(source, Path) and source.is_dir():
        return {name: (source / name).read_bytes() for name in known if (source / name).exists()}
    with zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
        # Zipping the unpacked folder again puts the files one level down.
        members = {
            Path(one.filename).name: one for one in archive.infolist() if Path(one.filename).name in known
        }
        if large := [name for name, one in members.items() if one.file_size > _MAX_FILE_BYTES]:
            raise TailgaugeError(f"{large[0]} in {bundle_name} is over 1 GiB")
        return {name: archive.read(one) for name, one in members.items()}


def _verify(files: dict[str, bytes], name: str) -> None:
    if bundles.CHECKSUMS_FILE not in files:
        raise TailgaugeError(f"{name} lacks {bundles.CHECKSUMS_FILE}")
    lines = (
        line.split() for line in files[bundles.CHECKSUMS_FILE].decode("utf-8-sig", "replace").splitlines()
    )
    listed = {words[1].lstrip("*"): words[0].lower() for words in lines if len(words) == 2}
    for member in dict.fromkeys([*_NEEDED, *listed, *files.keys() - {bundles.CHECKSUMS_FILE}]):
        if member not in files:
            raise TailgaugeError(f"{name} lacks {member:.60}")
        if hashlib.sha256(files[member]).hexdigest() != listed.get(member):
            raise TailgaugeError(
                f"{name}: {member} does not match its checksum, so it was changed or damaged"
            )
