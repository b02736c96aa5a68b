"""Reads the text, the form values and the downloads of a page without a browser."""

import csv
import html
import re
from decimal import Decimal


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def extract_rows(markup):
    """Return the text of each table row below a heading row."""
    return [extract_text(row) for row in re.findall(r"(?s)<tr[^>]*>\s*<td.*?</tr>", markup)]


def parse_csv(response):
    assert response.content.startswith("\N{BYTE ORDER MARK}".encode())
    return list(csv.DictReader(response.content.decode("utf-8-sig").splitlines()))


def extract_hidden_values(markup):
    inputs = re.findall(r'<input type="hidden" name="([^"]*)" value="([^"]*)"', markup)
    return {name: html.unescape(value) for name, value in inputs}


def extract_field_errors(markup):
    errors = re.findall(r'<small id="field-([^"]*)-note" class="bad" role="alert">(.*?)</small>', markup)
    return {name: extract_text(message) for name, message in errors}


def extract_issues(markup):
    """Return the text of each message about an invalid period, filter or grouping."""
    lists = re.findall(r'(?s)<ul class="input-issues".*?</ul>', markup)
    return [extract_text(item) for item in re.findall(r"(?s)<li.*?</li>", "".join(lists))]


def extract_totals(markup):
    """Return the call count and the billed amount of a Calls or Explore page."""
    values = dict(re.findall(r'<data id="(call-count|total)" value="([^"]*)"', markup))
    return int(values["call-count"]), Decimal(values["total"])


def extract_list_length(markup):
    return extract_text(re.search(r'(?s)<span class="list-length">(.*?)</span>', markup)[1])


def extract_link(markup, element_id):
    """Return None for a disabled link."""
    href = re.search(r'href="([^"]*)"', re.search(rf'<a [^>]*id="{element_id}"[^>]*>', markup)[0])
    return href and html.unescape(href[1])
