"""Each API protocol in one file: its route, request body, authentication and decoding."""
