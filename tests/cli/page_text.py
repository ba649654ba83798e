#!/usr/bin/env python3
"""usage: page_text.py FILE

Print the text of an HTML report, with a table's row on one line and a bar before each cell. Fail
if an element is not closed in order, or could load or run something.
"""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path

EMPTY = {"meta", "br"}
BLOCKS = {"h1", "h2", "h3", "h4", "p", "tr", "summary"}
OTHERS = set("html head body title style table td th div span b code details".split())


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open, self.text = [], []

    def handle_starttag(self, tag, attributes):
        assert tag in EMPTY | BLOCKS | OTHERS, tag
        assert tag == "meta" or dict(attributes).keys() <= {"class", "title", "open", "lang"}
        if tag not in EMPTY:
            self.open.append(tag)
        self.text.append("\n" if tag in BLOCKS else "|" if tag in ("td", "th") else "")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag, tag

    def handle_data(self, data):
        if "style" not in self.open:
            self.text.append(data.replace("\n", ""))


page = Page()
page.feed(Path(sys.argv[1]).read_text())
assert not page.open, page.open
print(re.sub(r" +(?=[|\n])", "", "".join(page.text)))
