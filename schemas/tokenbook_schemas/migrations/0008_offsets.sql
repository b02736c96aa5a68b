-- Every record below `next_offset` is stored, or lies in a row of `offset_gaps`. A row is written after its records, so
-- losing one only causes a replay. `consumer_group` is empty for the default group. `generation` increases when the
-- partition's log is replaced under the same `topic_id`. `checksum` is the CRC-32 of the record at `next_offset - 1`,
-- or 0 if that is unknown.
CREATE TABLE IF NOT EXISTS consumer_offsets
(
    topic String,
    topic_id String,
    partition Int32,
    consumer_group String,
    generation UInt32,
    next_offset UInt64,
    checksum UInt32
)
ENGINE = ReplacingMergeTree(next_offset)
ORDER BY (topic, topic_id, partition, consumer_group, generation);

-- Records that Kafka deleted before a worker read them. `record_count` is null if the number cannot be known.
-- A worker retracts a gap whose topic id returns. An operator dismisses one that is known to be empty.
CREATE TABLE IF NOT EXISTS offset_gap_records
(
    topic String,
    topic_id String,
    partition Int32,
    generation UInt32,
    first_offset UInt64,
    reason String,
    record_count Nullable(UInt64),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    detected_at DateTime64(6, 'UTC') DEFAULT now64(6),
    status Enum8('open' = 1, 'retracted' = 2, 'dismissed' = 3) DEFAULT 'open',
    updated_at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ReplacingMergeTree(updated_at)
ORDER BY (topic, topic_id, partition, generation, first_offset, reason)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW offset_gaps AS
SELECT * EXCEPT (status, updated_at) FROM offset_gap_records FINAL WHERE status = 'open';
