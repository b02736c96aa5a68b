from unittest.mock import Mock

from tokenbook_ledger.ingestion.checkpoints import CheckpointResolver
from tokenbook_ledger.ingestion.topic import TopicDescription


def test_a_partly_resumed_topic_that_is_deleted_again_has_a_gap_in_every_partition(db):
    def get_zero_offsets(partitions):
        return dict.fromkeys(partitions, 0)

    admin = Mock(topic="usage", get_start_offsets=get_zero_offsets, get_end_offsets=get_zero_offsets)
    admin.read_first_records.return_value = {}
    resolver = CheckpointResolver(db, admin, "group", "")
    for topic_id, partitions in [("first", {0, 1}), ("second", {0, 1}), ("first", {0}), ("third", {0, 1})]:
        resolver.resolve_checkpoints(TopicDescription(topic_id, 2), partitions)
    rows = db.query_rows("SELECT partition FROM offset_gaps WHERE topic_id = 'first' ORDER BY partition")
    assert [row["partition"] for row in rows] == [0, 1]
