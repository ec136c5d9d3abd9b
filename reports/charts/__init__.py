"""Charts: what each one shows, as plain data, and how it is drawn as SVG."""
