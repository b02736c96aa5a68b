from decimal import Decimal


def format_plain_decimal(amount: Decimal) -> str:
    """Format `amount` exactly, without an exponent or trailing zeros."""
    text = f"{amount:f}"
    stripped = text.rstrip("0").rstrip(".") if "." in text else text
    return stripped if amount else "0"
