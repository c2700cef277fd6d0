"""`sft serve`: the audit's page, with a local server behind it that can send any sample.

    server (listens, and guards) -> app (the routes, uploads and examples) -> pages, samples

Only `server` and `app` need the `serve` extra.
"""
