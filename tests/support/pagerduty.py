"""Applies Events API v2 events as PagerDuty's documentation describes, for a service with dynamic notifications."""


class FakePagerDuty:
    def __init__(self, events=()):
        self.open_incidents = {}  # the urgency by `dedup_key`
        self.notifications = []  # the urgency of each incident, when it opened
        self.apply_events(events)

    def apply_events(self, events):
        """A trigger under an open key only adds a log entry. A resolve under any other key is dropped."""
        for event in events:
            key = event["dedup_key"]
            assert 0 < len(key) <= 255
            if event["event_action"] == "resolve":
                self.open_incidents.pop(key, None)
            elif event["event_action"] == "trigger" and key not in self.open_incidents:
                self.open_incidents[key] = "high" if event["payload"]["severity"] in ("critical", "error") else "low"
                self.notifications.append(self.open_incidents[key])
