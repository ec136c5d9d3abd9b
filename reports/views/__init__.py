"""Views, one per command. Each builds a document from its command's results."""
