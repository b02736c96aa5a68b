-- Silences and acknowledgements, which is also their audit log. One row creates one, and a second row with the same id
-- ends it early. Both rows have the same subject, so that an erasure finds each by itself.
CREATE TABLE IF NOT EXISTS alert_silence_records
(
    id String,
    action Enum8('create' = 1, 'end' = 2),
    kind Enum8('silence' = 1, 'acknowledgement' = 2),
    at DateTime64(6, 'UTC'),
    expires_at DateTime64(6, 'UTC'),
    actor String,
    reason String,
    rule String,
    labels Map(String, String),
    level_key String
)
ENGINE = MergeTree
ORDER BY (id, action)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
