"""The template, the style sheet and the scripts that go into the page."""
