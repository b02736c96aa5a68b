-- The parent and the labels of each span, so that a call inherits labels from spans of other requests. `start_us` is 0
-- unless the span is a model call. Calls sort separately, so a search for them skips unrelated spans. The last three
-- columns are JSON. A row expires by its insertion date, so that a backfill is labelled too.
CREATE TABLE IF NOT EXISTS span_nodes
(
    trace_id String CODEC(ZSTD),
    span_id String CODEC(ZSTD),
    parent_id String CODEC(ZSTD),
    start_us Int64 CODEC(ZSTD),
    segments String CODEC(ZSTD),
    labels String CODEC(ZSTD),
    resource_labels String CODEC(ZSTD),
    is_call Bool DEFAULT start_us > 0 CODEC(ZSTD),
    stored_on Date DEFAULT toDate(now(), 'UTC')
)
ENGINE = ReplacingMergeTree
PARTITION BY stored_on
ORDER BY (is_call, trace_id, span_id)
TTL stored_on + INTERVAL 3 DAY
-- Trace ids are random, so each one that a batch reads is in another granule.
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, ttl_only_drop_parts = 1, auto_statistics_types = '',
    index_granularity = 1024;
