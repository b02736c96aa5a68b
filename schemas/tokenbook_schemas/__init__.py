"""The formats that Tokenbook stores and sends.

The models load on first use, so a service that only reads `limits` does not import pydantic.
"""

lazy from tokenbook_schemas.event import UsageEvent

__all__ = ["UsageEvent"]
