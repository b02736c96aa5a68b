from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import RuleSet

LATEST_DIGEST_SQL = "SELECT argMax(digest, at) FROM alert_rule_sets"
_BODY_SQL = "SELECT body FROM alert_rule_sets WHERE digest = {digest:String} LIMIT 1"


def compute_rules_digest(rules: RuleSet) -> str:
    return compute_digest(rules.model_dump_json())


def save_rules(db: Database, rules: RuleSet) -> None:
    db.insert_rows("alert_rule_sets", [{"digest": compute_rules_digest(rules), "body": rules.model_dump_json()}])


class RuleSetCache:
    """Parses the stored rule set, which may have 20,000 entries, only when its digest changes. Thread-safe."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._entry = ("", RuleSet())

    def load_rules(self) -> RuleSet:
        """Return the latest stored rule set, or an empty one if none is stored."""
        cached_digest, rules = self._entry
        if (digest := self._db.query_value(LATEST_DIGEST_SQL)) != cached_digest:
            body = self._db.query_value(_BODY_SQL, {"digest": digest}) if digest else "{}"
            rules = RuleSet.model_validate_json(body)
            self._entry = (digest, rules)
        return rules
