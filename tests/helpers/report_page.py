"""Read a report as its reader sees it."""

import json
from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    """The elements of a page, and the text of each section as a reader sees it."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self._section = [], {}, "top"
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._section = dict(attributes)["id"] if tag == "section" else self._section

    def handle_data(self, data):
        self.texts.setdefault(self._section, []).append(data)

    def __getitem__(self, section):
        return " ".join(" ".join(self.texts[section]).split())

    def data(self, section):
        """What the page's script draws in the section."""
        return json.loads(next(text for text in self.texts[section] if text.startswith("[{")))

    def values(self, attribute):
        return [given[attribute] for _, given in self.elements if attribute in given]
