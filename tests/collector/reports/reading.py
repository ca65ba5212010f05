"""Each format read back as its user would read it."""

import io
from functools import cache
from html.parser import HTMLParser

import openpyxl
import pandas as pd
import pypdf

from tailgauge.reports.sla.formats import render


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.rows, self._pieces = [], [], []
        self.feed(render(report, "html").decode())
        self.text = words(" ".join(self._pieces))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self._cell_start = len(self._pieces)

    def handle_endtag(self, tag):
        if tag == "td":
            self.rows[-1].append(words(" ".join(self._pieces[self._cell_start :])))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._pieces.append(data)

    def row(self, start):
        return next(row for row in self.rows if row and row[0].startswith(start))


def words(text):
    return " ".join(text.replace("\u200e", "").split())


@cache
def pdf_pages(pdf):
    return [words(page.extract_text()) for page in pypdf.PdfReader(io.BytesIO(pdf)).pages]


def workbook(report):
    return openpyxl.load_workbook(io.BytesIO(render(report, "xlsx")))


def records(sheet):
    headings, *rows = sheet.iter_rows(min_row=2, values_only=True)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def frame(report):
    return pd.read_csv(io.BytesIO(render(report, "csv")))


def figure(frame, table, name, period="this"):
    return frame[(frame["table"] == table) & (frame["figure"] == name) & (frame["period"] == period)]
