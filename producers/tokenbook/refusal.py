class Refused(Exception):
    """A budget or limit blocked a call before the request was sent."""
