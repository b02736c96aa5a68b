"""A metering reverse proxy for clients in any language. It needs the `gateway` extra.

`server` accepts a request and `dispatcher` admits it. `http_relay` or `websocket_relay` then forwards it, and passes
the same bytes to the tap's `Attempt` or `MeteredConnection`.
"""
