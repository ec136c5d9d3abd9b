"""Each command has a module. It imports only light things at the top, so that --help is quick."""
